"""The hub's real client, offline, on a cache that the test has filled."""

import sys

import numpy as np
import onnx
import pytest

import calrt_async as calrt
from calrt_async.serve.loading import Loader
from tests.support.models import parse_model

COMMIT = "5" * 40
X = np.float32([1, 2])


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def publish(kind="models", revision="main", file="onnx/m.onnx"):
        repository = tmp_path / f"{kind}--owner--repo"
        path, reference = repository / "snapshots" / COMMIT / file, repository / "refs" / revision
        for each in (path, reference):
            each.parent.mkdir(parents=True)
        reference.write_text(COMMIT)
        model = parse_model("g (float[2] x) => (float[2] y) { y = Add(x, w) }", w=10 * X)
        onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
        return path

    return publish


@pytest.mark.parametrize(
    ("address", "where"),
    [
        ("hf://owner/repo/onnx/m.onnx", {}),
        ("HF://models/owner/repo/onnx/m.onnx", {}),
        (f"hf://owner/repo@{COMMIT}/onnx/m.onnx", {"revision": "other"}),
        ("hf://owner/repo@refs/pr/12/onnx/m.onnx", {"revision": "refs/pr/12"}),
        ("hf://owner/repo@fix%2Fbias/onnx/m.onnx", {"revision": "fix/bias"}),
        ("hf://owner/repo/m@2x.onnx", {"file": "m@2x.onnx"}),
        ("hf://spaces/owner/repo/onnx/m.onnx", {"kind": "spaces"}),
    ],
)
def test_an_address_is_read_as_the_hub_reads_it(publish, address, where):
    publish(**where)
    with calrt.Runtime(threads=1) as runtime:
        assert runtime.load_sync(address).infer_sync(X)["y"].tolist() == [11, 22]


def test_an_address_goes_wherever_a_model_does(publish):
    address, path = "hf://owner/repo/onnx/m.onnx", publish()
    assert calrt.infer_sync(address, X)["y"].tolist() == [11, 22]
    assert calrt.StaticModel(address).info.name == "m"
    calrt.Calbin.create(path.with_name("all.calbin"), [address]).close()
    address = "hf://owner/repo/onnx/all.calbin"
    with calrt.Calbin(address) as calbin, calrt.Runtime(threads=1) as runtime:
        assert list(calbin) == list(Loader(runtime, [address]).load_all()) == ["m"]
        assert list(runtime.device().configure(address).result()) == ["m"]


@pytest.mark.parametrize("rest", ["", "owner", "owner/repo", "o/r@v1", "o/r@/m", "buckets/o/b/m"])
def test_an_address_that_names_no_file_is_refused(publish, rest):
    with pytest.raises(calrt.InputError, match="hf://OWNER/REPO"):
        calrt.StaticModel(f"hf://{rest}")


def test_external_data_that_cannot_be_fetched_is_named(publish):
    publish().with_name("m.data").unlink()
    with pytest.raises(calrt.ModelError, match=r"cannot fetch 'onnx/m\.data' of owner/repo"):
        calrt.StaticModel("hf://owner/repo/onnx/m.onnx")


def test_the_absent_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(calrt.UnsupportedError, match=r"calrt-async\[hub\]"):
        calrt.infer_sync("hf://owner/repo/other.onnx", X)
