"""From a kernel's Python source to an object file that loads without numba."""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any

import numba
from llvmlite import binding
from numba.core import codegen, compiler, config, cpu, typing
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing import templates

from calrt_async.kernels.native.calls import flags
from calrt_async.kernels.target import target, target_machine

# The settings that change or print numba's code, at their defaults. A user sets them for other
# code, and a kernel built with them would fail, or stay in the cache to slow later processes.
_SETTINGS = {
    "BOUNDSCHECK": None,
    "DEBUG_JIT": 0,
    "DEBUG_NRT": 0,
    "DEBUGINFO_DEFAULT": 0,
    "DISABLE_JIT": 0,
    "EXTEND_VARIABLE_LIFETIMES": 0,
} | {name: 0 for name in vars(config) if name.startswith("DUMP_")}


def compile_object(name: str, parameters: tuple[Hashable, ...], symbol: str) -> bytes:
    module_name, factory = name.split(".")
    with _default_settings():
        source = importlib.import_module(f"{__package__}.{module_name}")
        module, entry = _lower(getattr(source, factory)(*parameters))
    for value in (*module.functions, *module.global_variables):
        if value.name == entry:
            value.name = symbol
        elif not value.is_declaration and not value.name.startswith("llvm."):
            value.linkage = binding.Linkage.internal

    machine = target_machine()
    module.triple, module.data_layout = target().triple, str(machine.target_data)
    _optimise(module, machine)
    outside = [f.name for f in module.functions if f.is_declaration and f.name[:5] != "llvm."]
    if outside:
        raise RuntimeError(f"kernel {name} can raise or allocate: it calls {outside}")
    return machine.emit_object(module)


def _optimise(module: Any, machine: Any) -> None:
    """Generators unroll and vectorise for themselves, so a third of LLVM's usual work will do.

    NewGVN must stay out: it drops the flag by which a product and a sum become one instruction.
    """
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    # With the rest private, LLVM sees that nothing raises and drops numba's calls into Python.
    passes.add_ipsccp_pass()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_jump_threading_pass()
    passes.add_reassociate_pass()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))


def _lower(function: Callable[..., int]) -> tuple[Any, str]:
    """The LLVM module of a function on words, not yet optimised, and the name of its C entry.

    `numba.cfunc` would go on to make machine code for the CPU that numba was set up for. That
    takes time, and aborts the process if the kernel has an instruction which that CPU lacks.
    """
    words = (numba.int64,) * len(inspect.signature(function).parameters)
    context = _context()
    result = compiler.compile_extra(
        context.typing_context, context, function, words, numba.int64, flags(), locals={}
    )
    result.library._ensure_finalized()
    return result.library._final_module, result.fndesc.llvm_cfunc_wrapper_name


class _Library(codegen.AOTCodeLibrary):
    """Only links. numba would optimise each function alone, then twice more with each caller."""

    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass


class _Codegen(codegen.AOTCPUCodegen):
    _library_class = _Library


class _Typing(typing.Context):
    """Knows no arrays, which numba would try first for every sum of two integers."""

    def load_additional_registries(self) -> None:
        pass

    def install_registry(self, registry: Any) -> None:
        # To install an overloaded method, of which kernels call none, loads all of numba.
        loader = self._registries.setdefault(registry, templates.RegistryLoader(registry))
        for template in loader.new_registrations("attributes"):
            if not hasattr(template, "_overload_func"):
                self.insert_attributes(template(self))
        super().install_registry(registry)


class _Lowering(cpu.CPUContext):
    """Knows integers, ranges and tuples. The rest of numba takes as long to load as numba."""

    def init(self) -> None:
        super().init()
        self._internal_codegen = _Codegen("kernels")

    def load_additional_registries(self) -> None:
        from numba.cpython import builtins, iterators, numbers, rangeobj, tupleobj  # noqa: F401

    def post_lowering(self, module: Any, library: Any) -> None:
        """Would link numba's allocator into each function."""


@cache
def _context() -> Any:
    return _Lowering(_Typing())


@contextlib.contextmanager
def _default_settings() -> Iterator[None]:
    with global_compiler_lock:  # so that no other code is compiled with them
        config.reload_config()  # or numba might do it half-way, and undo ours
        users = {name: getattr(config, name) for name in _SETTINGS}
        vars(config).update(_SETTINGS)
        try:
            yield
        finally:
            vars(config).update(users)
