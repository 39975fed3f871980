import numpy as np
import onnx
import pytest

from calrt_async.errors import ModelError
from tests.support.models import parse_model
from tests.support.sample_models import convolution, ramp

WEIGHTS = ramp(8)


def save_model(path, location, **entries):
    model = parse_model("g (float[8] x) => (float[8] y) { y = Add(x, w) }")
    tensor = model.graph.initializer.add(name="w", data_type=1, dims=[8])
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(
    "location", ["../outside", "..\\outside", "sub/../../outside", "{absolute}", "C:/outside", ""]
)
def test_external_data_escapes_by_path(read, tmp_path, location):
    WEIGHTS.tofile(tmp_path / "outside")
    path = save_model(tmp_path / "model/m.onnx", location.format(absolute=tmp_path / "outside"))
    with pytest.raises(ModelError, match="not a path inside the model's folder"):
        read(path)


@pytest.mark.parametrize(("location", "target"), [("link", "outside"), ("link/outside", ".")])
def test_external_data_escapes_by_link(read, tmp_path, location, target):
    WEIGHTS.tofile(tmp_path / "outside")
    path = save_model(tmp_path / "model/m.onnx", location)
    (tmp_path / "model/link").symlink_to(tmp_path / target)
    with pytest.raises(ModelError, match="link out of the model's folder"):
        read(path)


@pytest.mark.parametrize(
    "entries", [{"length": 64}, {"offset": 4}, {"offset": -4}, {"length": 16}, {"offset": "x"}]
)
def test_external_data_escapes_by_range(read, tmp_path, entries):
    WEIGHTS.tofile(tmp_path / "data")
    with pytest.raises(ModelError, match="tensor 'w'"):
        read(save_model(tmp_path / "m.onnx", "data", **entries))


def test_external_data_that_is_missing_is_named(read, tmp_path):
    path = save_model(tmp_path / "m.onnx", "m.data")
    with pytest.raises(ModelError, match=r"m\.data.*No such file"):
        read(path)
    (tmp_path / "m.data").symlink_to("m.data")
    with pytest.raises(ModelError, match=r"m\.data"):
        read(path)


def test_external_data_needs_a_path(read, tmp_path, monkeypatch):
    WEIGHTS.tofile(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match="load the model by its path"):
        read(save_model(tmp_path / "m.onnx", "data").read_bytes())


def hub_snapshot(cache, *, shared):
    """A model in a Hugging Face cache. The `shared` files lie in the store of all repositories."""
    blobs = cache / "models--owner--repo/blobs"
    save_model(blobs / "1a2b", "m.data")
    WEIGHTS.tofile(blobs / "3c4d")
    snapshot = blobs.with_name("snapshots") / "c0ffee/onnx"
    snapshot.mkdir(parents=True)
    for name, blob in {"m.onnx": "1a2b", "m.data": "3c4d"}.items():
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
        if name in shared:
            (cache / "blobs" / blob[:2]).mkdir(parents=True)
            (blobs / blob).rename(cache / "blobs" / blob[:2] / blob)
            (blobs / blob).symlink_to(f"../../blobs/{blob[:2]}/{blob}")
    return snapshot


@pytest.mark.parametrize("shared", [(), ("m.onnx",), ("m.data",), ("m.onnx", "m.data")])
def test_good_external_data_in_a_hugging_face_cache(read, tmp_path, shared):
    snapshot = hub_snapshot(tmp_path / "disk", shared=shared)
    (tmp_path / "moved").symlink_to("disk")
    (tmp_path / "latest.onnx").symlink_to(snapshot / "m.onnx")
    through_a_link = tmp_path / "moved" / snapshot.relative_to(tmp_path / "disk")
    for path in (snapshot / "m.onnx", through_a_link / "m.onnx", tmp_path / "latest.onnx"):
        np.testing.assert_array_equal(read(path).graph.constants["w"], WEIGHTS)


@pytest.mark.parametrize("place", ["outside", "hub/token", "hub/models--other--repo/blobs/3c4d"])
@pytest.mark.parametrize("hop", range(3))
def test_external_data_escapes_a_hugging_face_cache(read, tmp_path, hop, place):
    snapshot = hub_snapshot(tmp_path / "hub", shared=["m.data"])
    (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    WEIGHTS.tofile(tmp_path / place)
    link = snapshot / "m.data"
    for _ in range(hop):
        link = link.parent.resolve() / link.readlink()
    link.unlink()
    link.symlink_to(tmp_path / place)
    with pytest.raises(ModelError, match="link out of the model's folder"):
        read(snapshot / "m.onnx")


def test_external_data_escapes_by_a_store_that_is_a_link(read, tmp_path):
    snapshot = hub_snapshot(tmp_path / "hub", shared=["m.data"])
    (tmp_path / "hub/blobs").rename(tmp_path / "outside")
    (tmp_path / "hub/blobs").symlink_to(tmp_path / "outside")
    with pytest.raises(ModelError, match="link out of the model's folder"):
        read(snapshot / "m.onnx")


def test_good_external_data_beside_the_target_of_a_link(read, tmp_path):
    target = save_model(tmp_path / "v2/m.onnx", "data")
    WEIGHTS.tofile(tmp_path / "v2/data")
    (tmp_path / "latest.onnx").symlink_to(target)
    np.testing.assert_array_equal(read(tmp_path / "latest.onnx").graph.constants["w"], WEIGHTS)


@pytest.mark.parametrize("location", ["./sub/data", "sub\\data"])
def test_good_external_data_in_a_subfolder(read, tmp_path, location):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/data").write_bytes(b"pad" + WEIGHTS.tobytes() + b"more")
    path = save_model(tmp_path / "m.onnx", location, offset=3)
    np.testing.assert_array_equal(read(path).graph.constants["w"], WEIGHTS)


@pytest.mark.parametrize("one_file", [True, False])
def test_good_external_data_from_another_working_directory(read, tmp_path, monkeypatch, one_file):
    (tmp_path / "model").mkdir()
    (tmp_path / "elsewhere").mkdir()
    options = {"all_tensors_to_one_file": one_file, "size_threshold": 0}
    onnx.save(convolution(), tmp_path / "model/m.onnx", save_as_external_data=True, **options)
    monkeypatch.chdir(tmp_path / "elsewhere")
    constants = read("../model/m.onnx").graph.constants
    np.testing.assert_array_equal(constants["w"], ramp(8, 4, 3, 3))
    assert constants["rows"].tolist() == [-1, 72]
