"""From a kernel's Python source to an object file that loads without numba."""

import importlib
import inspect
from collections.abc import Hashable

import numba
from llvmlite import binding

from calrt_async.kernels.target import target_machine


def compile_object(name: str, parameters: tuple[Hashable, ...], symbol: str) -> bytes:
    module_name, factory = name.split(".")
    function = getattr(importlib.import_module(f"{__package__}.{module_name}"), factory)(
        *parameters
    )
    signature = numba.int64(*[numba.int64] * len(inspect.signature(function).parameters))
    compiled = numba.cfunc(signature, error_model="numpy", forceinline=True)(function)

    module = binding.parse_assembly(compiled.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.native_name:
            value.name = symbol
        elif not value.is_declaration and not value.name.startswith("llvm."):
            value.linkage = binding.Linkage.internal

    # With the rest private, LLVM sees that nothing raises and drops numba's calls into Python.
    machine = target_machine()
    passes = binding.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    outside = [f.name for f in module.functions if f.is_declaration and f.name[:5] != "llvm."]
    if outside:
        raise RuntimeError(f"kernel {name} can raise or allocate: it calls {outside}")
    return machine.emit_object(module)
