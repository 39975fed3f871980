"""Random damage: to bytes, to JSON, and to the structure of an ONNX model."""

import contextlib
import copy
import json
import math

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

INTEGERS = [0, 0, 1, 1, -1, -1, 2, -2, 3, 4, 5, 7, -5, 33, 1000, 2**31, -(2**31), 2**62]
INTEGERS += [2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e30, math.inf, -math.inf, math.nan]
JSON_VALUES = [*INTEGERS, 2**80, 1.5, None, True, "", "x", "float32", "string", [], [[]], {}]
JSON_VALUES += [10**400, 1e308, 5e-324, -0.5, math.inf, "\ud800", "\0", "../x", "x" * 5000]


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        # Headers and lists of contents lie at the ends.
        spread = rng.choice([len(data), min(len(data), 300)])
        at = rng.choice([1, -1]) * rng.randrange(spread + 1) % max(len(data), 1)
        match rng.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + rng.randint(1, 8)]
            case 2:
                data[at:at] = rng.randbytes(rng.randint(1, 8))
            case 3:
                data[at : at + 4] = b"\xff" * 4
            case _:
                data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


def damaged_json(document, rng):
    """As text. Each key is as likely to be hit as another, however long the tables under it."""
    root = [document]
    for _ in range(rng.choice([1, 1, 2])):
        by_key = {}
        for parent, key in _places(root):
            is_table = isinstance(parent, list) or len(parent) > 50
            by_key.setdefault(len(parent) if is_table else key, []).append((parent, key))
        parent, key = rng.choice(rng.choice(list(by_key.values())))
        other_parent, other_key = rng.choice(list(_places(root)))
        match rng.randrange(6):
            case 0 if parent is not root:
                del parent[key]
            case 1:
                parent[key] = copy.deepcopy(other_parent[other_key])
            case _:
                parent[key] = copy.deepcopy(rng.choice(JSON_VALUES))
    return json.dumps(root[0])


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def mutate_model(model, rng):
    """Damage that protobuf still parses, and that therefore reaches the code behind it."""
    for _ in range(rng.randint(1, 3)):
        graph = rng.choice(list(graphs_in(model.graph)))
        mutation = rng.choice(_MUTATIONS)
        with contextlib.suppress(IndexError):  # the graph has nothing of that kind to damage
            mutation(model, graph, rng)


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from graphs_in(attribute.g)


def _change_attribute(model, graph, rng):
    attribute = rng.choice(rng.choice(graph.node).attribute)
    if attribute.ints and rng.random() < 0.7:
        attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(INTEGERS)
    else:
        _fill(attribute, rng)


def _add_attribute(model, graph, rng):
    node = rng.choice(graph.node)
    if onnx.defs.has(node.op_type, node.domain):
        known = onnx.defs.get_schema(node.op_type, node.domain).attributes
        name = rng.choice(sorted(known.keys() - {a.name for a in node.attribute}))
        _fill(node.attribute.add(name=name, type=known[name].type.value), rng)


def _fill(attribute, rng):
    attribute.i, attribute.f = rng.choice(INTEGERS), rng.choice(FLOATS)
    attribute.s = rng.choice([b"", b"SAME_UPPER", b"VALID", b"linear", b"ij,jk->", b"...", b"\xff"])
    attribute.ints[:] = rng.choices(INTEGERS, k=rng.randrange(5))
    attribute.floats[:] = rng.choices(FLOATS, k=rng.randrange(4))
    attribute.strings[:] = rng.choices([b"Relu", b""], k=rng.randrange(3))
    kept = {"INT": "i", "FLOAT": "f", "STRING": "s"}
    kind = AttributeProto.AttributeType.Name(attribute.type)
    for field in {"i", "f", "s", "ints", "floats", "strings"} - {kept.get(kind, kind.lower())}:
        attribute.ClearField(field)


def _drop_attribute(model, graph, rng):
    node = rng.choice(graph.node)
    node.attribute.remove(rng.choice(node.attribute))


def _retype_attribute(model, graph, rng):
    rng.choice(rng.choice(graph.node).attribute).type = rng.randrange(15)


def _rewire(model, graph, rng):
    node = rng.choice(graph.node)
    names = ["", "", *(name for other in graph.node for name in (*other.input, *other.output))]
    ends = rng.choice([node.input, node.input, node.output])
    at = rng.randrange(len(ends) + 1)
    changed = [*ends[:at], *rng.choices(names, k=rng.randrange(2)), *ends[at + rng.randrange(2) :]]
    ends[:] = changed


def _change_input_shape(model, graph, rng):
    dimensions = _tensor_type(rng.choice(graph.input)).shape.dim
    match rng.randrange(6):
        case 0:
            del dimensions[rng.randrange(len(dimensions) + 1) :]
        case 1:
            dimensions.add(dim_value=rng.randrange(4))
        case 2:
            rng.choice(dimensions).dim_param = "n"
        case 3:
            _tensor_type(rng.choice(graph.input)).ClearField("shape")
        case _:
            rng.choice(dimensions).dim_value = rng.choice(INTEGERS)


def _change_input_type(model, graph, rng):
    value = rng.choice(graph.input)
    if rng.random() < 0.8:
        _tensor_type(value).elem_type = rng.randrange(30)
    else:
        wrap = rng.choice([helper.make_sequence_type_proto, helper.make_optional_type_proto])
        value.type.CopyFrom(wrap(value.type))


def _tensor_type(value):
    return value.type.tensor_type


def _change_constant(model, graph, rng):
    tensor = rng.choice(graph.initializer)
    shape = rng.choice([tuple(tensor.dims), tuple(tensor.dims), (), (0,), (1,), (2,), (2, 2)])
    if all(0 <= extent < 100 for extent in shape):
        is_integer = tensor.data_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
        values = rng.choices(INTEGERS if is_integer else FLOATS, k=min(math.prod(shape), 8))
        array = np.resize(np.array(values, np.int64 if is_integer else np.float32), shape)
        if tensor.data_type == onnx.TensorProto.INT32:
            array = array.astype(np.int32)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _mislabel_constant(model, graph, rng):
    tensor = rng.choice(graph.initializer)
    if rng.random() < 0.5:
        tensor.data_type = rng.randrange(30)
    else:
        tensor.dims[:] = rng.choices(INTEGERS, k=rng.randrange(4))


def _change_opset(model, graph, rng):
    rng.choice(model.opset_import).version = rng.randrange(onnx.defs.onnx_opset_version() + 2)


def _change_operator(model, graph, rng):
    rng.choice(graph.node).op_type = rng.choice(_OPERATORS)


def _drop_part(model, graph, rng):
    parts = rng.choice([graph.node, graph.input, graph.output, graph.initializer])
    parts.remove(rng.choice(parts))


_OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})
_MUTATIONS = [
    *[_change_attribute, _add_attribute, _change_input_shape, _change_constant] * 3,
    _drop_attribute,
    _retype_attribute,
    _rewire,
    _rewire,
    _change_input_type,
    _mislabel_constant,
    _change_opset,
    _change_operator,
    _drop_part,
]
