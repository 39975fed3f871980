"""The models that the serving tests serve, and requests for them."""

import numpy as np

from tests.support.models import parse_model

WEIGHTS = np.random.default_rng(0).standard_normal((3, 2), np.float32)

ONNX_TYPES = {
    "BOOL": "bool",
    "UINT8": "uint8",
    "UINT16": "uint16",
    "UINT32": "uint32",
    "UINT64": "uint64",
    "INT8": "int8",
    "INT16": "int16",
    "INT32": "int32",
    "INT64": "int64",
    "FP16": "float16",
    "BF16": "bfloat16",
    "FP32": "float",
    "FP64": "double",
    "BYTES": "string",
}


def linear():
    return parse_model(
        """g (float[N,3] x) => (float[N,2] y, float[N,3] negated) {
            y = MatMul(x, w)
            negated = Neg(x)
        }""",
        w=WEIGHTS,
    )


def echo(datatype):
    onnx_type = ONNX_TYPES[datatype]
    return parse_model(f"g ({onnx_type}[A,B] x) => ({onnx_type}[A,B] y) {{ y = Identity(x) }}")


def lookup():
    return parse_model(
        """g (int64[N] index, float scale) => (float[N] y) {
            z = Gather(t, index)
            y = Mul(z, scale)
        }""",
        t=np.float32([10, 20, 30]),
    )


def count():
    """Counts to its input, so a request takes as long as a test likes."""
    return parse_model(
        """g (int64 n) => (int64 y) {
            y = Loop(n, go, zero) <body = body (int64 i, bool c, int64 a) => (bool d, int64 b) {
                d = Identity(c)
                b = Add(a, one)
            }>
        }""",
        go=True,
        zero=np.int64(0),
        one=np.int64(1),
    )


def fill():
    """Gives as many bytes as its input says, so an answer is as large as a test likes."""
    return parse_model("g (int64[1] n) => (uint8[N] y) { y = Expand(seven, n) }", seven=np.uint8(7))


def tensor(name="x", shape=(1, 3), datatype="FP32", data=(1, 2, 3), **fields):
    return {"name": name, "shape": shape, "datatype": datatype, "data": data, **fields}


def fill_request(n, binary=True):
    return {
        "inputs": [tensor("n", [1], "INT64", [n])],
        "parameters": {"binary_data_output": binary},
    }


def count_request(n):
    return {"inputs": [tensor("n", [], "INT64", [n])]}


def scaling(factor, width=3):
    """Multiplies by `factor`, with weights that are mapped from a file if `width` is 512."""
    return parse_model(
        f"g (float[N,{width}] x) => (float[N,{width}] y) {{ y = MatMul(x, w) }}",
        w=np.eye(width, dtype=np.float32) * factor,
    )
