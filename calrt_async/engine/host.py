"""Runs a call between plans, on values that may be sequences, strings or absent."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from calrt_async.compiler.draft import Call
from calrt_async.compiler.failures import raise_for
from calrt_async.core import limits
from calrt_async.core.tensors import TensorType
from calrt_async.errors import InputError, ModelError
from calrt_async.ops.base import Body, ControlFlow, Operator, evaluate


def run_on_host(call: Call, bodies: Mapping[str, Body], inputs: list[Any]) -> Sequence[Any]:
    op = call.op
    try:
        given = [x for x, name in zip(inputs, call.inputs, strict=True) if name]
        if not op.dynamic and all(isinstance(x, np.ndarray) for x in given):
            types = [None if x is None else TensorType.of(x) for x in inputs]
            op.check(*types)
            if type(op).infer_types is not Operator.infer_types:  # which would compute it twice
                for y in op.infer_types(*types):
                    limits.check_size(y.shape, y.dtype.itemsize)
        results = evaluate(op, [bodies, *inputs] if isinstance(op, ControlFlow) else inputs)
        if any(call.outputs[len(results) :]):
            raise ModelError(f"it gives only {len(results)} outputs")
    except Exception as error:
        raise_for(call.node, error, InputError)
    return results
