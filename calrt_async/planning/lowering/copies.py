"""Copies that change a tensor's layout, made only where a view will not do."""

from collections.abc import Sequence

from calrt_async.core.open_sizes import same, settled
from calrt_async.core.tensors import Shape
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.strides import Order, View, coalesce, lengthen_rows

COPY = ("movement.copy",)


def copy(builder: Builder, out: View, x: View) -> None:
    """`out[...] = x`."""
    if same(out.size, 0):
        return
    item = x.dtype.itemsize
    extents, strides = coalesce(
        out.shape, [out.strides, x.broadcast(out.shape).strides], out.order()
    )
    if item > 8:  # as two halves
        extents, strides, item = [*extents, 2], [[*own, 8] for own in strides], 8
    # A transpose reads along its rows and writes along its columns.
    packed = [same(stride, item) for stride in strides[1]]
    if len(extents) > 2 and any(packed[:-1]) and not (packed[-1] or same(strides[1][-1], 0)):
        axis = packed.index(True)
        for axes in (extents, *strides):
            axes.insert(-1, axes.pop(axis))
    elif packed and packed[-1]:
        lengthen_rows(extents, strides)
    sweep(
        builder, "copy", builder.kernels[COPY], extents, (out.address, x.address), strides,
        nbytes=2 * out.nbytes, settings=(item,),
    )  # fmt: skip


def copied(builder: Builder, x: View, order: Order | None = None, slack: int = 0) -> View:
    out = builder.empty(x.dtype, x.shape, order, slack)
    copy(builder, out, x)
    return out


def dense(builder: Builder, x: View, order: Order | None = None) -> View:
    """`x` without gaps in `order`, which is C order by default."""
    return x if x.is_dense(order) else builder.derived(x, lambda: copied(builder, x, order))


def packed_along(builder: Builder, x: View, axis: int) -> View:
    """`x` with `axis` contiguous."""
    if x.has_packed(axis):
        return x
    axis %= x.rank
    return dense(builder, x, [*(other for other in range(x.rank) if other != axis), axis])


def reshaped(builder: Builder, x: View, shape: Shape) -> View:
    # An axis that is squeezed away may be open, though by now it is known to be 1.
    view = x.reshaped(shape) or x.view(tuple(map(settled, x.shape)), x.strides).reshaped(shape)
    view = view or dense(builder, x).reshaped(shape)
    if view is None:
        raise ValueError(f"{x.shape} and {shape} differ in size")
    return view


def padded(
    builder: Builder,
    x: View,
    widths: Sequence[tuple[int, int]],
    fill: View,
    order: Order,
    slack: int = 0,
) -> View:
    """`x` inside a border of `fill`, which is one element."""
    shape = tuple([n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)])
    inside = out = builder.empty(x.dtype, shape, order, slack)
    fill = fill.view((), ())
    for axis, (begin, end) in enumerate(widths):
        if not (same(begin, 0) and same(end, 0)):
            copy(builder, inside.narrowed(axis, 0, begin), fill)
            copy(builder, inside.narrowed(axis, begin + x.shape[axis], end), fill)
            inside = inside.narrowed(axis, begin, x.shape[axis])
    copy(builder, inside, x)
    return out
