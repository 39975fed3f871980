"""Attention in plain numpy, and programs of one hand-made call."""

import numpy as np
from onnx import helper

from calrt_async.compiler.draft import Draft, Scope
from calrt_async.engine.program import Program
from calrt_async.formats.onnx_reader import read_onnx
from calrt_async.kernels.pages import POSITIONS
from calrt_async.ops.registry import OperatorRegistry
from tests.support.engine import run_guarded
from tests.support.models import graph_model

LOWEST = np.finfo(np.float32).min


def attention(op, q, k, v, mask=None, lengths=None, fresh=None, sinks=None):
    """What `Attend` means, a query at a time."""
    rows, heads, queries, depth = q.shape
    out = np.zeros((rows, heads, queries, v.shape[3]))
    mask = np.broadcast_to(0 if mask is None else mask, (rows, heads, queries, k.shape[2]))
    for row, head, query in np.ndindex(rows, heads, queries):
        first, end = 0, k.shape[2] if lengths is None else lengths[row]
        if op.causal:
            after = max(end - (q if fresh is None else fresh).shape[2], 0) + query + 1
            first, end = max(after - op.window, 0) if op.window else 0, min(end, after)
        if first >= end:
            continue
        keys, values = (x[row, head * k.shape[1] // heads, first:end] for x in (k, v))
        scores = keys.astype(float) @ q[row, head, query] * (op.scale or depth**-0.5)
        if op.softcap:
            scores = op.softcap * np.tanh(scores / op.softcap)
        scores = scores + mask[row, head, query, first:end]
        scores = np.append(scores, -np.inf if sinks is None else sinks[head])
        if not (op.zero_masked_rows and scores.max() == -np.inf):
            with np.errstate(invalid="ignore"):
                weights = np.exp(scores - scores.max())
                out[row, head, query] = weights[:-1] / weights.sum() @ values
    return out


def program_of(op, *inputs, open_axes=False):
    """A program that is one call of `op`, and its feed. An input that is None is omitted."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feed = {name: x for name, x in zip(names, inputs, strict=True) if name}
    model = graph_model([helper.make_node("Call", [*feed], ["y"], domain="test")], feed, ["y"])
    model.opset_import.append(helper.make_opsetid("test", 1))
    for x in model.graph.input:
        for axis, size in enumerate(x.type.tensor_type.shape.dim if open_axes else ()):
            size.dim_param = f"{x.name}_{axis}"
    graph = read_onnx(model, implements=OperatorRegistry().implements).graph
    draft = Draft.of(graph, lambda _: op, Scope())
    draft.calls[0].inputs = names
    return Program(draft), feed


def run_call(op, *inputs):
    (y,), kinds = run_guarded(*program_of(op, *inputs))
    assert "numpy" not in kinds
    return y


class Pages:
    """One row's cache. What has not been written is NaN."""

    def __init__(self, parts, positions):
        size = max(part.offset + part.nbytes for part in parts)
        self.pages = [np.full(size, 0xFF, np.uint8) for _ in range(positions // POSITIONS + 1)]
        self.addresses = np.array([page.ctypes.data for page in self.pages])

    def write(self, part, x):
        for page, start in zip(self.pages, range(0, x.shape[1], POSITIONS), strict=False):
            piece = x[:, start : start + POSITIONS]
            part.view(page)[:, : piece.shape[1]] = piece

    def read(self, part, length):
        return np.concatenate([part.view(page) for page in self.pages], 1)[:, :length]
