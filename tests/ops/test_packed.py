import numpy as np
import pytest

from calrt_async.errors import ModelError, UnsupportedError
from calrt_async.ops.packed import _FORMATS
from tests.support.closeness import Tolerance
from tests.support.differential import assert_node_agrees, run_outputs, whole
from tests.support.models import run_reference


@pytest.mark.parametrize("name", _FORMATS)
def test_random_blocks(name):
    elements, nbytes, _ = _FORMATS[name]
    blocks = whole(0, 255, 6 * nbytes, dtype=np.uint8)
    options = {"format": name, "shape": [3, 2 * elements], "opset": 29}
    with np.errstate(all="ignore"):
        assert_node_agrees(
            "DequantizePacked",
            blocks,
            oracle=run_reference,
            tolerance=Tolerance(relative=1e-4),
            **options,
        )


@pytest.mark.parametrize(
    ("name", "error"), [("gguf:q4_0", ModelError), ("gguf:iq2_xxs", UnsupportedError)]
)
def test_wrong_length_or_format(name, error):
    with pytest.raises(error):
        run_outputs("DequantizePacked", np.zeros(17, np.uint8), format=name, shape=[32], opset=29)
