"""Spells out the operators of classic machine learning as products, formulas and a few kernels.

Strings never reach a kernel: the host looks them up before a plan, and names labels after it.
"""

from collections.abc import Sequence

import numpy as np

from calrt_async.compiler.draft import Call, Editor
from calrt_async.compiler.failures import raise_for
from calrt_async.errors import ModelError
from calrt_async.ops.ml import DOMAIN


def spell_out(edit: Editor, call: Call) -> str | Sequence[str] | None:
    if call.op.op_type == "Scan" and call.bodies:
        from calrt_async.compiler.passes.classic.texts import normalize_each

        return normalize_each(edit, call)
    if call.op.domain != DOMAIN and call.op.op_type != "TfIdfVectorizer":
        return None
    # Only now, so that other models do not wait for these families to be imported.
    from calrt_async.compiler.passes.classic import features, grams, machines, models

    rule = (features.RULES | grams.RULES | machines.RULES | models.RULES).get(type(call.op))
    if rule is None or any(edit.scope.dtype(name) is None for name in call.inputs):
        return None
    try:
        with np.errstate(all="ignore"):
            return rule(edit, call.op, *call.inputs)
    except Exception as error:  # from attributes that the operator reads only on demand
        raise_for(call.node, error, ModelError)
