"""Calbin: one file that holds several named, compiled models with their weights."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import attrs

from calrt_async._version import __version__
from calrt_async.api.model_info import ModelInfo, describe_model
from calrt_async.core.graph import ModelSource
from calrt_async.core.tensors import TensorInfo
from calrt_async.errors import InputError
from calrt_async.formats.calbin_file import CalbinReader, check_csrs, write_calbin
from calrt_async.formats.sources import read_model
from calrt_async.ops.base import Operator

if TYPE_CHECKING:
    from calrt_async.devices.buffers.buffer import InputBuffer, OutputBuffer


class Calbin(CalbinReader):
    """An open calbin, from a path or bytes. It is a collection of its models' names.

    Pass it to `Runtime.load` with a `name`, or to `Device.configure`. A file that is damaged,
    truncated or of a newer format raises `ModelError`.
    """

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        models: Mapping[str, Any] | Iterable[str | os.PathLike[str]],
        *,
        csrs: Mapping[str, Iterable[str]] | None = None,
        operators: Iterable[type[Operator]] = (),
    ) -> Self:
        """Compile ONNX models into a calbin at `path`, which is replaced whole or not at all.

        `models` maps names to paths, bytes or `onnx.ModelProto`s, or lists paths, whose stems are
        the names. `csrs` maps a model's name to integer scalar inputs that buffers expose as
        registers. Give the custom `operators` that the models will be run with.
        """
        # Only making a calbin needs the compiler; listing one should be quick.
        from calrt_async.compiler.portable import simplify
        from calrt_async.ops.registry import OperatorRegistry

        sources = _by_name(models)
        registers = {name: _listed(inputs) for name, inputs in (csrs or {}).items()}
        if unknown := [name for name in registers if name not in sources]:
            raise InputError(f"CSRs are given for {unknown}, but the models are {list(sources)}")
        for source in sources.values():
            is_path = isinstance(source, str | os.PathLike)
            if is_path and os.path.realpath(source) == os.path.realpath(path):
                raise InputError(f"the calbin would overwrite its model {os.fspath(source)!r}")
        registry = OperatorRegistry(operators)
        today = datetime.now(UTC).isoformat(timespec="seconds")

        def compiled(name: str) -> ModelSource:
            model = read_model(sources[name], name=name, implements=registry.implements)
            declared = tuple(dict.fromkeys(registers.get(name, model.csrs)))
            check_csrs(model.graph, declared)
            metadata = {"date": today, **model.metadata, "calrt_version": __version__}
            graph = simplify(model.graph, registry)
            return attrs.evolve(model, graph=graph, metadata=metadata, csrs=declared)

        write_calbin(path, map(compiled, sources))
        return cls(path)

    def info(self, name: str | None = None) -> ModelInfo:
        """Describe a model. A calbin of one model needs no `name`."""
        return describe_model(self.read(name))

    def input_buffer(
        self, name: str | None = None, *, shapes: Mapping[str, Sequence[int]] | None = None
    ) -> "InputBuffer":
        """Reserve host memory for a model's inputs, which needs no runtime or device yet.

        The buffer serves that model on any device. Each request copies it there.
        """
        from calrt_async.devices.buffers.buffer import InputBuffer
        from calrt_async.devices.buffers.host import OnHost

        return InputBuffer(OnHost(self.read(name)), shapes)

    def output_buffer(
        self, inputs: "InputBuffer", *, shapes: Mapping[str, Sequence[int]] | None = None
    ) -> "OutputBuffer":
        """Reserve memory for the outputs that `inputs` lead to, in the same place."""
        from calrt_async.devices.buffers.buffer import OutputBuffer

        return OutputBuffer(inputs, shapes)

    def verify(self) -> None:
        """Check every model now, and not when it is loaded."""
        for name in self:
            self.read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Calbin of {list(self.names)}>"

    def __str__(self) -> str:
        """Each model with its tensors. Names are quoted, which makes them safe for a terminal."""
        lines = [f"calbin, format version {self.version}"]
        for info in map(self.info, self):
            size = f"{info.node_count:,} nodes, {info.parameter_bytes:,} bytes of weights"
            lines.append(f"{info.name!r}: {size}")
            for tensor in info.inputs:
                lines.append(_line("csr" if tensor.name in info.csrs else "input", tensor))
            lines += [_line("output", tensor) for tensor in info.outputs]
        return "\n".join(lines)


def _by_name(models: Any) -> dict[str, Any]:
    if isinstance(models, Mapping):
        sources = dict(models)
    else:
        sources = {}
        for path in _listed(models):
            if not isinstance(path, str | os.PathLike):
                raise InputError("a model that is not a path needs a name: pass {name: model}")
            if Path(path).stem in sources:
                raise InputError(f"two models are named {Path(path).stem!r}: pass {{name: path}}")
            sources[Path(path).stem] = path
    if not sources or not all(isinstance(name, str) and name for name in sources):
        raise InputError("a calbin needs at least one model, and a name in text for each")
    return sources


def _listed(items: Any) -> list[Any]:
    """One path or name stands for a list of one."""
    is_one = isinstance(items, str | bytes) or not isinstance(items, Iterable)
    return [items] if is_one else list(items)


def _line(role: str, tensor: TensorInfo) -> str:
    dtype = "any" if tensor.dtype is None else "string" if tensor.dtype == object else tensor.dtype
    shape = "of any shape" if tensor.shape is None else list(tensor.shape)
    return f"  {role:6} {tensor.name!r} {'sequence of ' * tensor.sequence}{dtype} {shape}"
