"""Targets for the files and flags that the commands read."""

import contextlib
import functools
import io
import json
import types
import typing

import attrs
import numpy as np
import onnx

from calrt_async import Runtime
from calrt_async.bench.contender import Entry
from calrt_async.bench.gate import Gate
from calrt_async.bench.report import Report, read_report
from calrt_async.cli import feeds
from calrt_async.cli.reports import present, present_differences
from calrt_async.cli.runtimes import resolve_devices
from calrt_async.cli.variants import parse_counts, parse_variations, varied
from calrt_async.devices.fallback.host_nodes import select
from calrt_async.formats.sources import read_model
from tests.fuzz.mutations import damaged_json, mutate_bytes
from tests.support.models import parse_model
from tests.support.sample_models import control_flow

_SIGNS = [*"=,.:*?[]!-\\ \n\0²٣\udcff", "", "0", "-1", "1e9", "9" * 30, "nan", "null", "[1]", "{}"]


def _example(kind, number=0):
    """A value with every field filled, so that new fields are fuzzed as they are added."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if attrs.has(kind):
        fields = attrs.fields(attrs.resolve_types(kind))
        absent = ("failure", "mismatch")
        return kind(**{x.name: _example(x.type, number) for x in fields if x.name not in absent})
    if origin in (types.UnionType, typing.Union):
        return _example(arguments[0], number)
    if origin is typing.Literal:
        return arguments[number]
    if origin is tuple:
        return tuple(_example(arguments[0], index) for index in range(2))
    if origin is dict:
        return {name: _example(arguments[1], number) for name in ("p50", "p99", "throughput")}
    return {str: f"xg:{number}", float: 0.25 * (1 + number), bool: False}.get(kind, 1 + number)


def report(folder, *, wide):
    """Shown alone and beside a sound one, in every form, and held up as a baseline."""
    sound, path, html = _example(Report), folder / "case.json", folder / "report.html"
    document = json.dumps(sound.to_document())

    def attempt(rng):
        path.write_text(damaged_json(json.loads(document), rng))
        damaged = read_report(path)
        checks = Gate(baseline=damaged, max_error=1, max_p99=1).check(sound)
        pair = rng.sample([("a", sound), ("b", damaged)], 2)
        form = {"as_json": rng.random() < 0.8, "html_file": html}
        screen = io.TextIOWrapper(io.BytesIO(), "utf-8")
        with contextlib.redirect_stdout(screen), contextlib.redirect_stderr(screen):
            present(attrs.evolve(damaged, gate=damaged.gate + checks), **form)
            present_differences(pair, **form)

    return attempt


def input_set(folder, *, wide):
    model, x = folder / "model.onnx", np.ones((2, 3), np.float32)
    onnx.save(parse_model("g (float[N, 3] x) => (float[N, 3] y) { y = Relu(x) }"), model)
    np.save(folder / "seed.npy", x)
    np.savez(folder / "seed.npz", first=x, second=x)
    np.savez_compressed(folder / "packed.npz", x=x)
    onnx.save_tensor(onnx.numpy_helper.from_array(x, "x"), folder / "seed.pb")
    seeds = [folder / name for name in ("seed.npy", "seed.npz", "packed.npz", "seed.pb")]

    def attempt(rng):
        if rng.random() < 0.3:
            (path := folder / "case.json").write_text(damaged_json({"x": x.tolist()}, rng))
        else:
            seed = rng.choice(seeds)
            (path := folder / f"case{seed.suffix}").write_bytes(
                mutate_bytes(seed.read_bytes(), rng)
            )
        with contextlib.redirect_stderr(io.StringIO()):
            feeds.prepare(str(model), None, feeds.InputOptions(None, None, None, 0, [path]))

    return attempt


def flags(folder, *, wide):
    """`--vary`, the sweeps' counts, and patterns for `--host-node`."""
    runtime = functools.cache(lambda: Runtime(threads=1))  # made in the process that runs cases
    graph = read_model(control_flow(), implements=lambda *operator: True).graph
    variations = ["threads=1,2", "max_batch=2", "precision=float32", "pcie_sim.lanes=1,4"]
    variations += ["pcie_sim.count=2", "pcie_sim.memory_mb=64"]

    def vary(text):
        entries = [Entry(runtime(), x) for x in resolve_devices(runtime(), ["pcie_sim"])]
        with varied(entries, parse_variations([text]), ()):
            pass

    def attempt(rng):
        seed, read = rng.choice(
            [
                *((text, vary) for text in variations),
                *[("1,2,40", functools.partial(parse_counts, "--sweep-batch"))] * 2,
                *((text, lambda x: select(graph, [x])) for text in ("*", "[a-z]*", "?*[!0-9]")),
            ]
        )
        text = list(seed)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(rng.choice([0, max(seed.find("="), 0)]), len(text) + 1)
            text[at : at + rng.randrange(2)] = [rng.choice(_SIGNS)]
        (folder / "case.txt").write_text(ascii("".join(text)))
        read("".join(text))

    return attempt
