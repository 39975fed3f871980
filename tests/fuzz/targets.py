"""What is fuzzed. A target prepares its seeds, and returns a function that tries one case."""

import contextlib
import copy
import io
import json
import random
import threading
import warnings
import zipfile

import numpy as np
import onnx
import xxhash
from onnx import helper, numpy_helper

from calrt_async.api.calbin import Calbin
from calrt_async.core.limits import check_size
from calrt_async.devices.input_checks import InputChecker
from calrt_async.engine.executor import Executor
from calrt_async.engine.program import compile_graph
from calrt_async.errors import InputError, Interrupted
from calrt_async.formats.sources import read_model
from calrt_async.kernels.team import Seat
from calrt_async.ops.registry import OperatorRegistry
from calrt_xg import XgModel, read_xgdb, write_xgdb
from tests.fuzz.command_targets import flags, input_set, report
from tests.fuzz.mutations import damaged_json, mutate_bytes, mutate_model
from tests.fuzz.near_misses import nudge
from tests.fuzz.operator_seeds import operator_seeds
from tests.fuzz.text_targets import chat_template, encoder_folder, generator_folder, tokenizer
from tests.support.engine import run_guarded
from tests.support.sample_models import SAMPLES, convolution, sample_feed

_MARGIN = 1 << 14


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


def operators(folder, *, wide):
    """A node that is almost right. Its results must not depend on what lies beside its tensors."""
    seeds, registry = operator_seeds(), OperatorRegistry()

    def attempt(rng):
        model, arrays = copy.deepcopy(rng.choice(seeds))
        for _ in range(rng.choice([1, 1, 2, 3])):
            nudge(model, arrays, rng)
        feed = _declare(model, arrays, rng)
        if rng.random() < 0.15:
            mutate_model(model, rng)
        onnx.save(model, folder / "case.onnx")
        graph = read_model(model, implements=registry.implements).graph
        with contextlib.closing(compile_graph(graph, operators=registry)) as program:
            names = [info.name for info in graph.inputs]
            feed = dict(zip(names, InputChecker(graph.inputs).check(feed), strict=False))
            first, second = (_run_amid(fill, program, feed) for fill in (0xFF, 0x01))
        assert _bits(first) == _bits(second), "a kernel read outside its tensors"

    return attempt


def calbin(folder, *, wide):
    """Damage to the container, or to its JSON under checksums that are right."""
    models = {name: make() for name, make in SAMPLES.items()}
    for index, (model, arrays) in enumerate(operator_seeds() if wide else ()):
        _declare(model, arrays, random.Random(index))  # Here no check of ONNX's stands before ours.
        models[f"operator{index}"] = model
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
            text = damaged_json(header, rng).encode()
            path.write_bytes(len(text).to_bytes(8, "little") + text + seed[header_end:])
        read_xgdb(path)
        if wide:
            model.init_graph(path).close()

    return attempt


TARGETS = {
    target.__name__: target
    for target in (
        *(onnx_reader, calbin, xgdb, engine, operators),
        *(generator_folder, encoder_folder, tokenizer, chat_template),
        *(report, input_set, flags),
    )
}


def _onnx_seeds(wide):
    """Models, each with values for the inputs that a mutation may turn into constants."""
    seeds = [(make(), {}) for make in SAMPLES.values()]
    if wide:
        from onnx.backend.test.loader import load_model_tests

        with warnings.catch_warnings(action="ignore"):
            cases = load_model_tests(kind="node")
        seeds = seeds * 50 + operator_seeds() * 10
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
        text = damaged_json(manifest, rng)
    else:
        entry = manifest["models"][name]["graph"]
        members[entry["member"]] = damaged_json(json.loads(members[entry["member"]]), rng).encode()
        entry["xxh3_64"] = xxhash.xxh3_64_hexdigest(members[entry["member"]])
        text = json.dumps(manifest)
    members["calbin.json"] = text.encode()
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
    with contextlib.closing(program), _impatient_seat() as seat:
        Executor(program).run(inputs, seat)


def _declare(model, arrays, rng):
    """Makes each array a constant, or an input of a fixed, open or unknown shape. Gives those."""
    del model.graph.input[:]
    feed, share, form = {}, rng.choice([0, 0.7, 1]), rng.randrange(4)
    for name, x in arrays.items():
        if feed and rng.random() < share:
            model.graph.initializer.append(numpy_helper.from_array(x, name))
            continue
        feed[name] = x
        shape = [x.shape, x.shape, [None] * x.ndim, None][form]
        kind = helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
    return feed


def _run_amid(fill, program, feed):
    """Every byte around the inputs, and of unwritten memory, is `fill`."""
    placed = {}
    for name, x in feed.items():
        if not isinstance(x, np.ndarray):
            raise InputError("only tensors are tried")
        placed[name] = x
        if not x.dtype.hasobject:
            memory = np.full(x.nbytes + 2 * _MARGIN, fill, np.uint8)
            placed[name] = np.ndarray(x.shape, x.dtype, memory, _MARGIN)
            placed[name][...] = x
    with _impatient_seat() as seat:
        return run_guarded(program, placed, seat, fill)[0]


def _bits(y):
    if isinstance(y, np.ndarray):
        return y.tolist() if y.dtype.hasobject else y.tobytes()
    return [*map(_bits, y)] if isinstance(y, list) else repr(y)


@contextlib.contextmanager
def _impatient_seat():
    """A model may ask for endless work; it must then give way to a cancellation."""
    seat = Seat()
    deadline = threading.Timer(0.3, seat.cancel)
    deadline.start()
    try:
        yield seat
    except Interrupted:
        raise InputError("cancelled") from None
    finally:
        deadline.cancel()
