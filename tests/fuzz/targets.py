"""What is fuzzed. A target prepares its seeds, and returns a function that tries one case."""

import io
import json
import threading
import warnings
import zipfile

import numpy as np
import onnx
import xxhash
from onnx import numpy_helper

from calrt_async.api.calbin import Calbin
from calrt_async.core.limits import check_size
from calrt_async.engine.executor import Executor
from calrt_async.engine.program import compile_graph
from calrt_async.errors import InputError, Interrupted
from calrt_async.formats.sources import read_model
from calrt_async.kernels.team import Seat
from calrt_async.ops.registry import OperatorRegistry
from calrt_xg import XgModel, read_xgdb, write_xgdb
from tests.fuzz.mutations import mutate_bytes, mutate_json, mutate_model
from tests.support.sample_models import SAMPLES, convolution, sample_feed


def onnx_reader(folder, *, wide):
    """ONNX to graph, with damage to the bytes or the structure, and with and without expansion."""
    seeds = _onnx_seeds(wide)

    def attempt(rng):
        data = _damaged_onnx(seeds, rng).SerializeToString()
        if rng.random() < 0.25:
            data = mutate_bytes(data, rng)
        expand = rng.random() < 0.5
        (folder / "case.onnx").write_bytes(data)
        read_model(data, implements=lambda *operator: not expand)

    return attempt


def engine(folder, *, wide):
    """A damaged model, read, compiled and run."""
    seeds, operators = _onnx_seeds(wide), OperatorRegistry()

    def attempt(rng):
        data = _damaged_onnx(seeds, rng).SerializeToString()
        (folder / "case.onnx").write_bytes(data)
        _run(read_model(data, implements=operators.implements).graph, operators)

    return attempt


def calbin(folder, *, wide):
    """Damage to the container, or to its JSON under checksums that are right."""
    models = {name: make() for name, make in SAMPLES.items()}
    Calbin.create(folder / "seed.calbin", models, csrs={"control_flow": ["rate"]})
    seed, operators = (folder / "seed.calbin").read_bytes(), OperatorRegistry()

    def attempt(rng):
        name = rng.choice(list(models))
        data = mutate_bytes(seed, rng) if rng.random() < 0.4 else _forged(seed, name, rng)
        (folder / "case.calbin").write_bytes(data)
        opened = Calbin(data)
        str(opened)
        source = opened.read(name)
        source.original()
        if wide:
            _run(source.graph, operators)

    return attempt


def xgdb(folder, *, wide):
    """Damage to the bytes or to the header, and then on to the swapping of weights."""
    model, path = XgModel(convolution()), folder / "case.xgdb"
    write_xgdb(path, model.weights())
    seed = path.read_bytes()
    header_end = 8 + int.from_bytes(seed[:8], "little")

    def attempt(rng):
        if rng.random() < 0.5:
            path.write_bytes(mutate_bytes(seed, rng))
        else:
            header = dict(sorted(json.loads(seed[8:header_end]).items()))
            mutate_json(header, rng)
            text = json.dumps(header).encode()
            path.write_bytes(len(text).to_bytes(8, "little") + text + seed[header_end:])
        read_xgdb(path)
        if wide:
            model.init_graph(path).close()

    return attempt


TARGETS = {target.__name__: target for target in (onnx_reader, calbin, xgdb, engine)}


def _onnx_seeds(wide):
    """Models, each with values for the inputs that a mutation may turn into constants."""
    seeds = [(make(), {}) for make in SAMPLES.values()]
    if wide:
        from onnx.backend.test.loader import load_model_tests

        with warnings.catch_warnings(action="ignore"):
            cases = load_model_tests(kind="node")
        seeds *= 50
        for case in cases:
            pairs = zip(case.model.graph.input, case.data_sets[0][0], strict=True)
            arrays = {
                v.name: np.asarray(x) for v, x in pairs if isinstance(x, np.ndarray | np.generic)
            }
            if "expanded" not in case.name and sum(x.size for x in arrays.values()) < 20_000:
                seeds.append((case.model, arrays))
    return seeds


def _damaged_onnx(seeds, rng):
    seed, arrays = rng.choice(seeds)
    model = onnx.ModelProto()
    model.CopyFrom(seed)
    for name, array in list(arrays.items())[rng.choice([0, 1, 1, 1, 2, 9]) :]:
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    mutate_model(model, rng)
    return model


def _forged(seed, name, rng):
    with zipfile.ZipFile(io.BytesIO(seed)) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    manifest = json.loads(members["calbin.json"])
    if rng.random() < 0.2:
        mutate_json(manifest, rng)
    else:
        entry = manifest["models"][name]["graph"]
        graph = json.loads(members[entry["member"]])
        mutate_json(graph, rng)
        members[entry["member"]] = json.dumps(graph).encode()
        entry["xxh3_64"] = xxhash.xxh3_64_hexdigest(members[entry["member"]])
    members["calbin.json"] = json.dumps(manifest).encode()
    forged = io.BytesIO()
    with zipfile.ZipFile(forged, "w") as archive:
        for member, data in members.items():
            archive.writestr(member, data)
    return forged.getvalue()


def _run(graph, operators):
    program = compile_graph(graph, operators=operators)
    for info in graph.inputs:
        check_size([n if isinstance(n, int) else 2 for n in info.shape or ()], 16)
    feed = sample_feed(graph.inputs)
    inputs = [[feed[x.name]] * 2 if x.sequence else feed[x.name] for x in graph.inputs]
    # A model may ask for endless work; it must then give way to a cancellation.
    seat = Seat()
    deadline = threading.Timer(0.3, seat.cancel)
    deadline.start()
    try:
        Executor(program).run(inputs, seat)
    except Interrupted:
        raise InputError("cancelled") from None
    finally:
        deadline.cancel()
        program.close()
