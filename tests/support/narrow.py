"""Quantized matrices as models store them, beside the numbers that they stand for."""

from typing import NamedTuple

import numpy as np
from onnx import helper

from tests.support.models import graph_model

CONTRIB = "com.microsoft"


class Quantized(NamedTuple):
    weights: np.ndarray
    """`[depth, columns]`, each rounded once to float32."""
    constants: dict[str, np.ndarray]
    attributes: dict[str, int]

    def product(self, x, y, bias="", **attributes):
        zeros = "zeros" if "zeros" in self.constants else ""
        inputs = [x, "codes", "scales", zeros, "", bias]
        sizes = dict(zip("KN", self.weights.shape, strict=True))
        attributes |= self.attributes | sizes
        return helper.make_node("MatMulNBits", inputs, [y], domain=CONTRIB, **attributes)


def pack_fields(values, bits):
    """Bytes along the last axis, each with its first value lowest."""
    digits = values[..., None] >> np.arange(bits) & 1
    return np.packbits(digits.reshape(*values.shape[:-1], -1), -1, bitorder="little")


def quantized(depth, columns, bits=4, block=32, zeros=None, scales=np.float32, dtype=np.float32):
    """`zeros` is None, "packed" or "real". The scales have type `dtype`, but fit `scales`."""
    rng, blocks = np.random.default_rng([depth, columns, bits]), -(-depth // block)
    codes = rng.integers(0, 1 << bits, (columns, blocks, block))
    steps = (rng.standard_normal((columns, blocks)) / (1 << bits)).astype(scales).astype(dtype)
    constants = {"codes": pack_fields(codes, bits), "scales": steps}
    centres = np.full(steps.shape, 1 << bits - 1)
    if zeros == "packed":
        centres = rng.integers(0, 1 << bits, steps.shape)
        constants["zeros"] = pack_fields(centres, bits)
    elif zeros == "real":
        centres = constants["zeros"] = rng.uniform(0, 1 << bits, steps.shape).astype(dtype)
    centred = codes.astype(np.float32) - centres.astype(np.float32)[..., None]
    weights = (centred * steps.astype(np.float32)[..., None]).reshape(columns, -1)[:, :depth].T
    return Quantized(weights, constants, {"bits": bits, "block_size": block})


def contrib_model(nodes, feed, outputs, constants):
    model = graph_model(nodes, feed, outputs, constants=constants)
    model.opset_import.add(domain=CONTRIB, version=1)
    return model
