"""How `run`, and so every command that takes inputs, reads and writes tensors."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from onnx import helper, numpy_helper

from calrt_async import InputError, TensorInfo
from calrt_async.cli import json_tensors, tensor_files
from calrt_async.core import limits
from tests.support.models import graph_model, relabelling_model

X = np.float32([[1, -2.5], [3, 4]])
PAIR = "g (float[N,T] a, int64[N,T] b) => (float[N,T] c, int64[N,T] d) {c=Neg(a) d=Identity(b)}"


def outputs_of(calrt, *arguments):
    calrt("run", *arguments, "-o", "out.npz")
    with np.load("out.npz", allow_pickle=False) as archive:
        return dict(archive)


WRITERS = {
    "named.npz": lambda file: np.savez(file, x=X),
    "unnamed.npz": lambda file: np.savez_compressed(file, X),
    "fortran doubles é.NPY": lambda file: np.save(file, np.asfortranarray(X, ">f8")),
    "tensor.pb": lambda file: file.write(numpy_helper.from_array(X).SerializeToString()),
    "named.json": lambda file: file.write(b'{"x": [[1, -2.5], [3, 4e0]]}'),
    "bare.JSON": lambda file: file.write(b"\r\n[[1, -2.5],\r\n [3, 4]]\r\n\r\n"),
    "notepad.json": lambda file: file.write(json.dumps(X.tolist()).encode("utf-8-sig")),
    "powershell.json": lambda file: file.write(json.dumps(X.tolist()).encode("utf-16")),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("option", ["--inputs={}", "--input=x={}"])
def test_every_format_gives_the_same_tensor(calrt, echo, name, option):
    with open(name, "wb") as file:
        WRITERS[name](file)
    outputs = outputs_of(calrt, echo("float[N,2]"), option.format(name))
    np.testing.assert_array_equal(outputs["y"], X, strict=True)


@given(
    hnp.arrays(
        st.sampled_from([np.float32, np.float64, np.int64, np.uint64, np.int8, np.bool_]),
        hnp.array_shapes(min_dims=0),
    )
)
def test_json_keeps_every_value(x):
    value = json_tensors.to_value(
        json.loads(json.dumps(x.tolist())), TensorInfo("x", x.dtype, None)
    )
    np.testing.assert_array_equal(value.astype(x.dtype), x, strict=True)


def test_json_whole_numbers_may_have_a_decimal_point(calrt, echo):
    Path("x.json").write_text(f"[1.0, {2**62 + 1}]")
    assert outputs_of(calrt, echo("int64[2]"), "-i", "x.json")["y"].tolist() == [1, 2**62 + 1]


@pytest.mark.parametrize(
    ("kind", "text", "words"),
    [
        ("float[N]", "", "it is empty"),
        ("float[N]", "[1, 2,]", "near '[1, 2,]'"),
        ("float[N]", "// a comment\n[1]", "line 1, column 1, near '// a comment"),
        ("float[N]", '[1, "2"]', 'has "2" at [1]; expected a number'),
        ("float[N]", "[1, null]", "has null at [1]"),
        ("float[N]", '{"x": {"data": [1]}}', "has an object"),
        ("float[N]", '{"x": [1], "x": [2]}', "'x' more than once"),
        ("float[N]", '{"X": [1]}', "names ['X'], but the model takes ['x']"),
        ("float[N]", "[1e300]", "does not fit"),
        ("float[N]", "[[1]]", "has shape [1, 1]"),
        ("float[N,M]", "[[1, 2], [3]]", "differ in length"),
        ("int32[N]", "[1.5]", "has 1.5 at [0]"),
        ("int32[N]", f"[{2**40}]", "does not fit"),
        ("int64[N]", f"[{2**63}]", "fits int64"),
        ("string[N]", '["a", 1]', "expected a string"),
        pytest.param("float[N]", "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_bad_json_is_refused_with_its_cause(calrt, echo, kind, text, words):
    Path("x.json").write_text(text)
    assert words in calrt.refusal("run", echo(kind), "--inputs", "x.json", "-o", "out.npz")
    assert not Path("out.npz").exists()


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(("save", "name"), [(np.save, "x.npy"), (np.savez, "x.npz")])
def test_a_pickle_is_never_loaded(calrt, echo, save, name):
    save(name, np.array([Trap()]))
    assert "pickle" in calrt.refusal("run", echo("float[N]"), "--inputs", name)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("name", ["unnamed.npz", "named.npz", "fortran doubles é.NPY"])
def test_a_damaged_file_is_an_input_error(tmp_path, name):
    path = tmp_path / name
    with path.open("wb") as file:
        WRITERS[name](file)
    whole = path.read_bytes()
    declared = {"x": TensorInfo("x", X.dtype, None)}
    for cut in range(0, len(whole), 3):
        path.write_bytes(whole[:cut])
        with pytest.raises(InputError):
            tensor_files.read_inputs(path, declared)
        path.write_bytes(whole[:cut] + b"\xff" + whole[cut + 1 :])
        try:
            assert tensor_files.read_inputs(path, declared)["x"].size == X.size
        except InputError as error:
            assert name in str(error)


def test_size_limits(calrt, echo, monkeypatch):
    model = echo("float[N]")
    monkeypatch.setattr(limits, "MAX_BYTES", 10_000)
    monkeypatch.setattr(json_tensors, "MAX_JSON_BYTES", 10)
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(20_000))
    Path("x.json").write_text("[1, 2, 3, 4, 5]")
    assert "the limit is 10,000" in calrt.refusal("run", model, "--inputs", "x.npz")
    assert "the limit is 10,000" in calrt.refusal("run", model, "--shape", "5000")
    assert "use .npz" in calrt.refusal("run", model, "--inputs", "x.json")


def test_random_data_is_seeded(calrt, echo):
    model = echo("float[N,64]")
    first, again, other = (outputs_of(calrt, model, "--seed", seed)["y"] for seed in (1, 1, 2))
    assert first.shape == (1, 64)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (["a=2,5"], (2, 5)),
        (["b=2X5"], (2, 5)),
        (["a=[2, 5]"], (2, 5)),
        (["T=5"], (1, 5)),
        (["T=5", "N=3"], (3, 5)),
    ],
)
def test_a_shape_also_sizes_the_inputs_that_share_its_dimensions(
    calrt, save_model, shapes, expected
):
    outputs = outputs_of(calrt, save_model(PAIR), *(f"--shape={shape}" for shape in shapes))
    assert outputs["c"].shape == outputs["d"].shape == expected


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "give --shape a=SIZE,SIZE"),
        (["--shape", "2,5"], "needs NAME="),
        (["--shape", "a=2"], "is float32 [N, T], not [2]"),
        (["--shape", "a=-1,5"], "not a shape"),
        (["--shape", "z=1"], "named dimensions are ['N', 'T']"),
        (["-i", "a=x.npy"], "missing input 'b'"),
        (["-i", "a=x.npy", "--shape", "a=2,2"], "both a file and a --shape"),
        (["-i", "z=x.npy"], "out of ['a', 'b']"),
        (["-i", "a=absent.npy"], "cannot read 'absent.npy'"),
        (["-i", "a=photo.jpg"], ".npz, .npy, .pb and .json"),
        (["--inputs", "x.npy"], "one tensor with no name"),
        (["-i", "a=x.npy", "-o", "x.npy"], "already uses that file"),
        (["-o", "model.onnx"], "already uses that file"),
        (["-o", "."], "not a regular file"),
        (["-o", "absent/y.npz"], "folder does not exist"),
    ],
)
def test_mistakes_are_never_papered_over(calrt, save_model, arguments, words):
    np.save("x.npy", X)
    assert words in calrt.refusal("run", save_model(PAIR), *arguments)


def test_files_and_random_data_mix(calrt, save_model):
    np.save("x.npy", X)
    outputs = outputs_of(calrt, save_model(PAIR), "-i", "a=x.npy", "--shape", "b=2,2")
    np.testing.assert_array_equal(outputs["c"], -X)
    assert set(outputs["d"].flat) <= {0, 1}


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("string[2]", '["é", "b"]', {"y": ["é", "b"]}),
        ("bfloat16[2]", "[1.5, -2]", {"y": [1.5, -2]}),
        ("bool[2]", "[true, 0]", {"y": [True, False]}),
        ("seq(float[N])", "[[1], [2, 3]]", {"y.0": [1], "y.1": [2, 3]}),
    ],
)
def test_outputs_of_any_type_open_with_numpy_alone(calrt, echo, kind, text, expected):
    Path("x.json").write_text(text, "utf-8")
    outputs = outputs_of(calrt, echo(kind), "-i", "x.json")
    assert {name: y.tolist() for name, y in outputs.items()} == expected


def test_any_output_name_can_be_saved(calrt, save_model):
    names = ["file", "allow_pickle", "/a/b:0"]
    nodes = [helper.make_node("Identity", ["k=v"], [name]) for name in names]
    np.save("x.npy", X)
    model = save_model(graph_model(nodes, {"k=v": X}, names))
    assert list(outputs_of(calrt, model, "-i", "k=v=x.npy")) == names


def test_json_summary_is_strict_json(calrt, echo):
    Path("x.json").write_text("[-Infinity, 2]")
    (summary,) = calrt.json("run", echo("float[2]"), "-i", "x.json")["outputs"]
    assert (summary["min"], summary["max"], summary["first"]) == ("-inf", 2, ["-inf", 2])


@pytest.mark.parametrize("text", ['{"x": {"2": 0.5}}', '{"2": 0.5}'])
@pytest.mark.parametrize("option", ["--inputs=x.json", "--input=x=x.json"])
def test_a_map_is_a_json_object(calrt, save_model, text, option):
    Path("x.json").write_text(text)
    outputs = outputs_of(calrt, save_model(relabelling_model()), option)
    assert outputs == {"y.0.seven": 0, "y.0.two": 0.5}
