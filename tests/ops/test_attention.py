"""ONNX's node tests cover the options one by one. These mix them, and see which path runs."""

from functools import partial

import numpy as np
import pytest

from calrt_async.errors import InputError
from tests.support.attention_nodes import assert_all_paths_give, converted
from tests.support.differential import assert_node_agrees, normal, positional_model
from tests.support.models import run_compiled, run_reference

build = partial(positional_model, "Attention", opset=25)

NEW = (normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 6))
PAST = (normal(2, 2, 4, 8), normal(2, 2, 4, 6))


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"is_causal": 1, "softcap": 0.8},
        {"is_causal": 1, "left_window_size": 1},
        {"left_window_size": 1, "right_window_size": 2},
    ],
)
@pytest.mark.parametrize(
    "rest",
    [
        (),
        (normal(3, 9) > -0.3, *PAST),
        (normal(2, 1, 3, 7), *PAST),
        (normal(4, 3, 5), None, None, np.int64([2, 5])),
    ],
)
def test_masks_and_caches(rest, attributes):
    make = partial(build, outputs=3 if len(rest) == 3 else 1, **attributes)
    assert_all_paths_give(run_reference(*make((*NEW, *rest))), make, (*NEW, *rest))


def test_heads_too_deep_for_the_kernel():
    inputs = (normal(1, 1, 2, 2100, seed=seed) for seed in range(3))
    assert_node_agrees("Attention", *inputs, opset=23, oracle=run_reference)


def test_mask_of_one_column_broadcasts_only_before_opset_24():
    inputs = (*NEW, np.zeros((3, 1), np.float32))
    assert_all_paths_give(run_reference(*build(NEW)), partial(build, opset=23), inputs)
    assert_all_paths_give([np.repeat(NEW[2][:, :, :1], 2, 1).repeat(3, 2)], build, inputs)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [-1, 6, 2**32 + 1])
def test_length_outside_the_keys(length, dtype):
    inputs = converted((*NEW, None, None, None, np.int64([2, length])), dtype)
    with pytest.raises(InputError, match=r"nonpad_kv_seqlen|out of range"):
        run_compiled(*build(inputs))
