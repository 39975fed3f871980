"""Spells out the operators of classic machine learning as products, formulas and a few kernels.

Strings never reach a kernel: the host looks them up before a plan, and names labels after it.
"""

from collections.abc import Sequence

from calrt_async.compiler.draft import Call, Editor
from calrt_async.ops.ml import DOMAIN


def spell_out(edit: Editor, call: Call) -> str | Sequence[str] | None:
    if call.op.domain != DOMAIN and call.op.op_type != "TfIdfVectorizer":
        return None
    # Only now, so that other models do not wait for these families to be imported.
    from calrt_async.compiler.passes.classic import features, grams, models

    rule = (features.RULES | grams.RULES | models.RULES).get(type(call.op))
    if rule is None or any(edit.scope.dtype(name) is None for name in call.inputs):
        return None
    return rule(edit, call.op, *call.inputs)
