"""Compiles every kernel for a CPU that need not be this one, and runs none.

    python -m tests.support.every_kernel aarch64

It takes a process for each CPU, since the kernels' source reads its target on import, and LLVM
aborts when it cannot select an instruction.
"""

import inspect
import sys

from llvmlite import binding

from calrt_async.kernels import target
from calrt_async.kernels.formula import Term
from calrt_async.kernels.records import CELLS
from calrt_async.kernels.weight_formats import BFLOAT16S, BYTES, FLOATS, codes

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
CPUS = {
    name: (X86, *target.LEVELS[name])
    for name in ("sse4", "avx", "avx2", "avx-vnni", "avx512", "avx512-vnni")
} | {"aarch64": (ARM, *target.LEVELS["neon"])}
EXTENSIONS = {"avx512-bf16": X86, "neon-dot": ARM}
"""Levels that differ from another only in the instructions of their products."""
ELF_MACHINES = {X86: 62, ARM: 183}


def formulas():
    """Every operation, and every dtype read in every way and written."""
    from calrt_async.kernels.native.elements import ELEMENTS, OPERATIONS

    logic = {"and": ["bool"] * 2, "or": ["bool"] * 2, "xor": ["bool"] * 2, "not": ["bool"]}
    takes = logic | {"where": ["bool", "float32", "float32"], "float": ["int32"]}
    divisions = dict.fromkeys(("quotient", "remainder", "modulo"), "int64")
    takes |= {name: [dtype] * 2 for name, dtype in divisions.items()}
    gives = divisions | {"double": "float64", "int32": "int32", "int64": "int64"}
    gives |= {"encode_uint8": "uint8", "encode_int8": "int8"}
    tests = {*logic, "less", "less_equal", "equal", "is_nan"}
    for name, function in OPERATIONS.items():
        dtypes = takes.get(name, ["float32"] * len(inspect.signature(function).parameters))
        term = Term(name, tuple(~index for index in range(len(dtypes))))
        operands = tuple((dtype, "tensor") for dtype in dtypes)
        yield (term,), operands, "bool" if name in tests else gives.get(name, "float32")
    for dtype in ELEMENTS.keys() - {"int64"}:
        for role in ("tensor", "scalar", "columns", "sums"):
            yield (), ((dtype, role),), dtype
    for dtype in ("uint8", "int8"):
        yield (
            (Term(f"encode_{dtype}", (~0, ~1)),),
            (("float32", "sums"), ("float32", "scalar")),
            dtype,
        )
    yield (Term("float", (~0,)),), (("int64", "tensor"),), "float32"


def variants():
    """Parameters for each factory, which together reach all of its code."""
    from calrt_async.kernels.native.tile import ARITHMETIC

    # Only x86 has the instruction that small weights are for.
    arithmetics = [x for x in ARITHMETIC if x != "small_bytes" or target.target().lanes >= 8]
    with_zeros = codes(4, 64, "float32", "uint8")
    plain = codes(2, 16, "float16")
    rounded = codes(4, 32, "bfloat16")._replace(arithmetic="rounded")
    reductions = [("sum", "float32"), ("product", "int64"), ("max", "bool"), ("min", "float32")]
    return {
        "attention.attention": [()],
        "attention_product.product": [()],
        "attention_stream.stream": [()],
        "cells.activate": [()],
        "chain.chain": [()],
        "chain.prepared": [()],
        "control.copy_at": [()],
        "cumulative.accumulate": [("add", "float32"), ("mul", "int64")],
        "detection.suppress": [()],
        "forest.walk": [("sum",), ("min",), ("max",)],
        "elementwise.formula": list(formulas()),
        "gemm.gemm": [(weights,) for weights in (FLOATS, BYTES, BFLOAT16S, rounded)],
        "heads.count_keys": [(4,), (8,)],
        "indexing.combine": [("add", "float32"), ("mul", "int64"), ("max", "float64")],
        "indexing.gather": [()],
        "indexing.locate": [()],
        "indexing.scatter": [()],
        "keys.count_grams": [()],
        "keys.look_up": [()],
        "keys.number_words": [()],
        "machines.couple": [()],
        "machines.distances": [()],
        "matmul.dots": [("float32",), ("int64",)],
        "matmul.tiles": [("float64",), ("int32",)],
        "movement.copy": [()],
        "movement.drop_faint": [()],
        "movement.pack": [()],
        "movement.resample": [(2,)],
        "narrow.look_up": [(FLOATS,), (with_zeros,)],
        "narrow.round_rows": [(4, 32), (8, 16)],
        "narrow.tile": [(weights,) for weights in (BFLOAT16S, with_zeros, plain, rounded)],
        "quantization.quantize": [()],
        "recurrent.recur": [(cell,) for cell in CELLS],
        "rotary.rotate": [("angles", False), ("positions", True), ("lengths", False)],
        "rows.log_softmax": [()],
        "rows.normalize": [(False,), (True,)],
        "rows.reduce_along": reductions,
        "rows.reduce_down": reductions,
        "rows.softmax": [()],
        "runner.assist": [()],
        "runner.run_steps": [()],
        "sampling.bilinear": [()],
        "sampling.roi_align": [()],
        "selection.best": [
            ("float32", False, True),
            ("uint64", True, False),
            ("int8", True, False),
        ],
        "selection.top": [("float32",), ("int64",), ("float16",)],
        "spin.count_down": [()],
        "slide.slide": [
            ("weighted", "float32", 3, 1, 1),
            ("max", "uint8", 2, 2, 1),
            ("sum", "int8", 1, 1, 2),
        ],
        "sweep.sweep": [()],
        "tile.tile": [(arithmetic,) for arithmetic in arithmetics],
        "winograd.convolve": [(2,), (4,)],
        "winograd.filters": [(2,), (4,)],
    }


def compile_all(cpu):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    chosen = target.describe(*CPUS.get(cpu) or (EXTENSIONS[cpu], *target.LEVELS[cpu]))
    target.target = lambda: chosen
    from calrt_async.kernels.native.build import compile_object

    for name, parameter_sets in variants().items():
        if cpu in EXTENSIONS and name not in ("gemm.gemm", "narrow.tile", "tile.tile"):
            continue
        for parameters in parameter_sets:
            print(name, parameters, flush=True)
            code = compile_object(name, parameters, "kernel")
            assert int.from_bytes(code[18:20], "little") == ELF_MACHINES[chosen.triple]


if __name__ == "__main__":
    compile_all(sys.argv[1])
