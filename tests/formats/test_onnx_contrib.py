import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from calrt_async.errors import UnsupportedError
from calrt_async.formats.onnx_contrib import BODIES, IN_DEFAULT_DOMAIN
from tests.support.contrib import CONTRIB
from tests.support.differential import normal, run_outputs


def test_an_attribute_from_a_later_release_is_refused():
    with pytest.raises(UnsupportedError, match="QuickGelu"):
        run_outputs("QuickGelu", normal(2), from_a_later_release=1, **CONTRIB)


def test_the_attributes_that_we_know_are_those_of_onnxruntime():
    domains = dict.fromkeys(IN_DEFAULT_DOMAIN, "")
    schemas = [
        x for x in get_all_operator_schema() if x.domain == domains.get(x.name, CONTRIB["domain"])
    ]
    theirs = {x.name: set(x.attributes) for x in schemas}
    for op_type, body in BODIES.items():
        assert set(body.attributes.split()) <= theirs[op_type], op_type


def test_a_file_that_is_laid_out_for_one_cpu_is_refused_with_advice():
    with pytest.raises(UnsupportedError, match="ORT_ENABLE_EXTENDED"):
        run_outputs("ReorderInput", normal(1, 16, 2, 2), domain="com.microsoft.nchwc")
