"""Damage that leaves a node almost right, and so gets past coarse checks to the kernels."""

import contextlib

import numpy as np
from onnx import AttributeProto, numpy_helper

from tests.fuzz.mutations import FLOATS, INTEGERS, graphs_in

_STRINGS = [b"", b"LEAF", b"BRANCH_EQ", b"BRANCH_MEMBER", b"PROBIT", b"(", b".*", b"a|", b"\xff"]


def nudged(number, rng):
    near = [number + 1, number - 1, number * 2, number // 2, -number, 0, number + 2**32]
    return max(min(rng.choice(near if rng.random() < 0.7 else INTEGERS), 2**63 - 1), -(2**63))


def nudged_array(x, rng):
    """Of another size, rank or type, or with another integer in it."""
    match rng.randrange(10):
        case 0:
            return x.reshape(rng.choice([(-1,), (1, *x.shape), (*x.shape, 1)]))
        case 1:
            return x[0, ...] if x.ndim and len(x) and rng.random() < 0.5 else x.T.copy()
        case 2 if x.dtype.kind in "iuf":
            with np.errstate(all="ignore"):
                return x.astype(rng.choice("efdbBiq"))
        case 3 | 4 | 5 | 6 if x.dtype.kind == "i" and x.size:
            x, at = x.copy(), rng.randrange(x.size)
            x.flat[at] = np.int64(nudged(int(x.flat[at]), rng)).astype(x.dtype)
            return x
    shape = [*x.shape] or [1]
    size = shape[axis := rng.randrange(len(shape))]
    shape[axis] = rng.choice([size + 1, max(size - 1, 0), size * 2, size // 2, 0, 1])
    return (
        np.resize(x, shape) if x.size else np.full(shape, "" if x.dtype.hasobject else 0, x.dtype)
    )


def nudge(model, arrays, rng):
    """One of the model's attributes or constants, or of the `arrays` for its inputs."""
    graphs = list(graphs_in(model.graph))
    attributes = [x for graph in graphs for node in graph.node for x in node.attribute]
    tensors = [x for graph in graphs for x in graph.initializer]
    choice = rng.randrange(len(attributes) + len(tensors) + len(arrays) + 1)
    with contextlib.suppress(IndexError):  # there is nothing of that kind
        if choice < len(attributes):
            _nudge_attribute(attributes[choice], rng)
        elif choice < len(attributes) + len(tensors):
            _nudge_tensor(rng.choice(tensors), rng)
        elif choice < len(attributes) + len(tensors) + len(arrays):
            name = rng.choice(list(arrays))
            arrays[name] = nudged_array(arrays[name], rng)
        else:  # A size that several inputs share changes in all of them.
            old = rng.choice([size for x in arrays.values() for size in x.shape])
            new = rng.choice([0, 1, old + 1, old * 2])
            for name, x in arrays.items():
                if x.size:
                    arrays[name] = np.resize(x, [new if n == old else n for n in x.shape])


def _nudge_tensor(tensor, rng):
    array = nudged_array(numpy_helper.to_array(tensor), rng)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _nudge_attribute(attribute, rng):
    match attribute.type:
        case AttributeProto.INT:
            attribute.i = nudged(attribute.i, rng)
        case AttributeProto.FLOAT:
            attribute.f = rng.choice(FLOATS)
        case AttributeProto.STRING:
            attribute.s = rng.choice(_STRINGS)
        case AttributeProto.TENSOR:
            _nudge_tensor(attribute.t, rng)
        case AttributeProto.INTS:
            _nudge_list(attribute.ints, lambda old: nudged(old, rng), rng)
        case AttributeProto.FLOATS:
            _nudge_list(attribute.floats, lambda old: rng.choice(FLOATS), rng)
        case AttributeProto.STRINGS:
            _nudge_list(attribute.strings, lambda old: rng.choice(_STRINGS), rng)


def _nudge_list(items, change, rng):
    at = rng.choice(range(len(items)))
    match rng.randrange(6):
        case 0:
            del items[at]
        case 1:
            del items[rng.choice([0, at]) :]
        case 2:
            items.append(items[at])
        case _:
            items[at] = change(items[at])
