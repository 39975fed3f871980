"""Gathering a request's inputs, or a set of them, from files and from seeded random data."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from calrt_async.bench.workload import Feed, Prompting, Workload
from calrt_async.cli import models, tensor_files, terminal
from calrt_async.cli.options import check_targets, split_pair
from calrt_async.cli.shapes import InputShapes
from calrt_async.core import dtypes, limits
from calrt_async.core.graph import Graph
from calrt_async.core.tensors import Shape, TensorInfo
from calrt_async.devices.input_checks import InputChecker, describe
from calrt_async.errors import InputError

_SET_SUFFIXES = (".npz", ".npy", ".pb", ".json")


@attrs.frozen
class InputOptions:
    inputs: Path | None
    input: Sequence[str] | None
    shape: Sequence[str] | None
    seed: int
    input_set: Sequence[Path] = ()


def prepare(
    model: str, name: str | None, options: InputOptions, *targets: Path | None
) -> tuple[Workload, Graph]:
    """Find every mistake in the model, the inputs and the output paths before anything runs."""
    path = models.locate(model)
    with terminal.progress(f"Reading {path.name}"):
        graph = models.read(path, name).graph
    declared = {info.name: info for info in graph.inputs}
    files = _files_by_input(options.input or (), declared)
    members = [file for source in options.input_set for file in _files_in(source)]
    check_targets(*targets, keep=filter(None, [path, options.inputs, *files.values(), *members]))

    feed = tensor_files.read_inputs(options.inputs, declared) if options.inputs else {}
    feed |= {name: tensor_files.read_input(file, declared[name]) for name, file in files.items()}
    if members:
        if options.shape:
            raise InputError("--shape makes random inputs, which an --input-set does not take")
        input_set = _read_set(members, graph, feed)
        return Workload(path, next(iter(input_set.values())), name, input_set), graph
    # Someone who gave files and forgot one should hear of it, and not get noise in its place.
    wants_random = options.shape or not (options.inputs or files)
    random = _random_inputs(declared, feed, options) if wants_random else {}
    values = InputChecker(graph.inputs).check(feed | random)
    if random:
        made = ", ".join(f"{name} {list(x.shape)}" for name, x in random.items())
        terminal.note(f"Random data, seed {options.seed}: {made}")
    return Workload(path, dict(zip(declared, values, strict=True)), name), graph


def _files_in(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    # Hidden files are not requests: macOS leaves a "._a.npy" beside each file that it copies.
    visible = (x for x in source.iterdir() if not x.name.startswith("."))
    files = sorted(x for x in visible if x.suffix.lower() in _SET_SUFFIXES)
    if not files:
        raise InputError(f"{str(source)!r} holds no {', '.join(_SET_SUFFIXES)} file")
    return files


def _read_set(files: Sequence[Path], graph: Graph, shared: Feed) -> dict[str, Feed]:
    """`shared` gives the inputs that are the same in every request."""
    declared = {info.name: info for info in graph.inputs}
    if shared and declared.keys() <= shared.keys():
        raise InputError("--inputs and --input give every input, so the --input-set gives none")
    check = InputChecker(graph.inputs).check
    requests: dict[str, Feed] = {}
    for file in files:
        for origin, feed in tensor_files.read_input_set(file, declared, shared).items():
            try:
                requests[origin] = dict(zip(declared, check({**shared, **feed}), strict=True))
            except InputError as error:
                raise InputError(f"cannot use {origin!r}: {error}") from error
    return requests


def _files_by_input(options: Sequence[str], declared: Mapping[str, TensorInfo]) -> dict[str, Path]:
    files = {}
    for option in options:
        name, file = split_pair(option, declared)
        if name is None and len(declared) == 1:
            (name,) = declared
        if name is None or name not in declared:
            raise InputError(
                f"--input takes NAME=FILE with a name out of {list(declared)}, not {option!r}"
            )
        if name in files:
            raise InputError(f"--input gives {name!r} more than once")
        files[name] = Path(os.path.expanduser(file))  # not every shell expands ~ after a "="
    return files


def _random_inputs(
    declared: Mapping[str, TensorInfo], from_files: Mapping[str, Any], options: InputOptions
) -> dict[str, np.ndarray]:
    shapes = InputShapes(declared, options.shape or ())
    for name, value in from_files.items():
        if name in shapes.given:
            raise InputError(f"input {name!r} has both a file and a --shape")
        if isinstance(value, np.ndarray):
            shapes.learn(declared[name], value.shape)

    generator = np.random.default_rng(options.seed)
    return {
        name: _random_tensor(info, shapes.settle(info), generator)
        for name, info in declared.items()
        if name not in from_files and (name in shapes.given or not info.optional)
    }


def _random_tensor(
    info: TensorInfo, shape: Shape | None, generator: np.random.Generator
) -> np.ndarray:
    what = f"input {info.name!r} is {describe(info)}"
    if info.sequence or info.dtype is None or info.dtype == dtypes.STRING:
        raise InputError(f"{what}, which cannot be random; give --input {info.name}=FILE")
    if shape is None:
        sizes = [str(size) if isinstance(size, int) else "SIZE" for size in info.shape or [None]]
        raise InputError(f"{what}; give --shape {info.name}={','.join(sizes)}, or a file")
    limits.check_size(shape, max(info.dtype.itemsize, dtypes.FLOAT32.itemsize))
    if info.dtype in (np.int8, np.uint8):  # pixels, or quantized values
        bounds = np.iinfo(info.dtype)
        return generator.integers(bounds.min, bounds.max, shape, info.dtype, endpoint=True)
    if info.dtype in dtypes.INTEGERS | dtypes.NARROW_INTEGERS | dtypes.BOOLS:
        # Other integers are ids, masks and indices, for which only 0 and 1 are surely valid.
        return generator.integers(0, 2, shape, np.int8).astype(info.dtype)
    return generator.standard_normal(shape, np.float32).astype(info.dtype, copy=False)


def prepare_prompts(
    source: str, file: str | None, prompt_tokens: int, new_tokens: int
) -> Prompting:
    from calrt_async.text.decoder import Signature
    from calrt_async.text.folder import Folder
    from calrt_async.text.tokenizer import tokenizers_package

    tokenizers_package()  # before any download
    folder = Folder(source, file)
    # A model of another kind should be refused once, and not by every device.
    Signature(models.read(folder.model, None).graph, folder.tensor_names)
    if folder.context_length and prompt_tokens + new_tokens > folder.context_length:
        raise InputError(
            f"--prompt-tokens and --new-tokens add up to {prompt_tokens + new_tokens}, but the "
            f"model's context is {folder.context_length}"
        )
    return Prompting(
        title=f"{folder.name}/{folder.file}",
        folder=folder.root,
        file=folder.file,
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
    )
