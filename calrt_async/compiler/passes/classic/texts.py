"""skl2onnx keeps a text's row by normalising each text alone in a Scan. One call does it all."""

import attrs
import numpy as np

from calrt_async.compiler.draft import Call, Editor
from calrt_async.core.dtypes import STRING
from calrt_async.ops.base import Operator
from calrt_async.ops.control import Scan
from calrt_async.ops.strings import StringNormalizer


@attrs.frozen
class NormalizeEach(Operator):
    """A stop word leaves an empty string in its place."""

    dynamic = True

    normalizer: StringNormalizer

    def compute(self, x: np.ndarray) -> np.ndarray:
        normalize = self.normalizer.normalize
        texts = ["".join(normalize([text])) for text in x.ravel().tolist()]
        return np.array(texts, object).reshape(x.shape)


def normalize_each(edit: Editor, call: Call) -> str | None:
    body = call.bodies["body"]
    if len(call.inputs) != 1 or len(call.outputs) != 1 or len(body.calls) != 1:
        return None
    op, (x,), (inner,) = call.op, call.inputs, body.calls
    if type(op) is not Scan or op.num_scan_inputs != 1:
        return None
    turns = op.scan_input_axes + op.scan_input_directions
    is_plain = not any(turns + op.scan_output_axes + op.scan_output_directions)
    is_whole_body = (inner.inputs, inner.outputs) == (list(body.inputs), body.outputs)
    is_column = edit.scope.has_dtype(x, STRING) and (edit.scope.shape(x) or ())[1:] == (1,)
    if type(inner.op) is StringNormalizer and is_plain and is_whole_body and is_column:
        return edit.emit(NormalizeEach(inner.op), x, like=x)
    return None
