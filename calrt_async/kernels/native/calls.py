"""How numba code calls this package's own functions.

numba's `intrinsic` and `register_jitable` would type a function anew for each constant argument,
and optimise a helper and make host code of it, only to inline it. These add plain LLVM code to
the kernel being built. They leave the function as it is, so generators can call it too.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from numba import types
from numba.core import compiler
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

Function = TypeVar("Function", bound=Callable[..., Any])


def declare(function: Function, result: Any, lower: Callable[..., Any]) -> Function:
    """Have `lower(context, builder, signature, arguments)` emit each call of `function`."""

    class Template(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return None if keywords else result(*map(types.unliteral, arguments))

    infer_global(function, types.Function(Template))
    lower_builtin(function, types.VarArg(types.Any))(lower)
    return function


def outer(function: Function) -> Function:
    """Make numba code callable from numba code. It returns an integer, or is annotated `None`."""

    def lower(context: Any, code: Any, signature: Any, arguments: Any) -> Any:
        compiled = context.compile_subroutine(code, function, signature, flags=flags())
        return context.call_internal(code, compiled.fndesc, signature, arguments)

    returns_nothing = function.__annotations__["return"] is None
    return declare(function, types.none if returns_nothing else types.int64, lower)


def flags() -> Any:
    chosen = compiler.Flags()
    chosen.no_compile = chosen.no_cpython_wrapper = chosen.forceinline = True
    chosen.no_rewrites = True  # they are for arrays
    chosen.error_model = "numpy"
    return chosen
