"""Finds the keys and values that an export repeats or flattens to suit an attention operator."""

from typing import NamedTuple

from calrt_async.compiler.draft import Editor
from calrt_async.compiler.head_ops import AsStored, Detour
from calrt_async.ops.layout import Expand, Transpose
from calrt_async.ops.views import Reshape, Unsqueeze


class Found(NamedTuple):
    op: AsStored
    inputs: list[str]


def find_stored(edit: Editor, k: str, v: str, heads: int) -> Found | None:
    """`heads` is 0 if the operator takes them in heads, and else says how it splits them."""
    (k_detour, k_inputs), (v_detour, v_inputs) = (_trace(edit, name, heads) for name in (k, v))
    if k_detour is None or v_detour is None:
        return None
    inputs = [k_inputs[0], v_inputs[0], *k_inputs[1:], *v_inputs[1:]]
    return Found(AsStored(k_detour, v_detour, heads), inputs)


def _trace(edit: Editor, name: str, heads: int) -> tuple[Detour | None, list[str]]:
    """The way from a tensor in heads to `name`; then that tensor, and the sizes on the way."""
    joining, repeating, sizes = None, None, list[str]()
    if heads:
        flat = edit.made_by(name, Reshape)
        turned = edit.made_by(flat.inputs[0], Transpose) if flat else None
        if flat is None or turned is None or turned.op != Transpose(perm=(0, 2, 1, 3)):
            return None, []
        assert isinstance(flat.op, Reshape)
        joining, name, sizes = flat.op, turned.inputs[0], flat.inputs[1:]
    merged = edit.made_by(name, Reshape)
    spread = edit.made_by(merged.inputs[0], Expand) if merged else None
    raised = edit.made_by(spread.inputs[0], Unsqueeze) if spread else None
    if merged and spread and raised:
        axes = getattr(raised.op, "axes", None) or tuple(map(edit.scope.scalar, raised.inputs[1:]))
        if axes in ((2,), (-3,)) and len(edit.scope.shape(raised.inputs[0]) or ()) == 4:
            assert isinstance(merged.op, Reshape)
            repeating, name = merged.op, raised.inputs[0]
            sizes = [spread.inputs[1], merged.inputs[1], *sizes]
    return (Detour(repeating, joining) if sizes else None), [name, *sizes]
