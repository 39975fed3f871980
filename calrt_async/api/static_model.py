"""Static memory: a model planned for fixed shapes, run in an arena that the caller may own."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import attrs
import numpy as np

from calrt_async.api.model_info import ModelInfo, describe_model
from calrt_async.core.tensors import ALIGNMENT, TensorInfo, TensorType, aligned_bytes
from calrt_async.devices.fixed_shapes import fixed_types
from calrt_async.engine.executor import Executor
from calrt_async.engine.program import Program, compile_graph
from calrt_async.errors import ClosedError, InputError
from calrt_async.formats.sources import read_model
from calrt_async.kernels.team import Seat
from calrt_async.ops.base import Operator
from calrt_async.ops.registry import OperatorRegistry


class StaticModel:
    """A model compiled for one set of input shapes, so that its memory needs are known beforehand.

    `source` and `name` are as for `Runtime.load`. `shapes` fixes the inputs that have dynamic
    dimensions. A model whose inner shapes depend on its data raises `UnsupportedError`.
    """

    arena_alignment = ALIGNMENT
    """An arena's address must be a multiple of this."""

    def __init__(
        self,
        source: Any,
        *,
        name: str | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        operators: Iterable[type[Operator]] = (),
    ) -> None:
        registry = OperatorRegistry(operators)
        model = read_model(source, name=name, implements=registry.implements)
        graph = model.graph
        types = list(fixed_types(graph.inputs, shapes or {}).values())

        program = compile_graph(graph, operators=registry)
        try:
            footprint = program.measure(types)
        except BaseException:
            program.close()
            raise
        self._program: Program | None = program
        self._instances: list[StaticInstance] = []
        self._input_types, self._output_types = types, footprint.outputs
        self.arena_bytes = footprint.arena_bytes
        """The least size of an arena."""
        self.info: ModelInfo = attrs.evolve(
            describe_model(model),
            activation_bytes=footprint.arena_bytes,
            inputs=_with_types(graph.inputs, types),
            outputs=_with_types(graph.outputs, footprint.outputs),
        )

    @property
    def parameters(self) -> np.ndarray:
        """The weights as the kernels read them: read-only bytes, packed for this CPU."""
        packed = self._open_program().weights.view()
        packed.flags.writeable = False
        return packed

    def new_arena(self) -> np.ndarray:
        """Bytes of the right size and alignment, for a caller with no memory of its own."""
        return aligned_bytes(self.arena_bytes)

    def bind(self, arena: Any = None) -> "StaticInstance":
        """Make an instance that keeps its activations in `arena`, or else in a new one.

        `arena` is any writable, contiguous buffer. It holds nothing between runs, so instances that
        never run at the same time can share one.
        """
        program = self._open_program()
        block = self.new_arena() if arena is None else self._checked(arena)
        instance = StaticInstance(
            Executor(program, arena=block),
            block,
            _zeros(self.info.inputs, self._input_types),
            _zeros(self.info.outputs, self._output_types),
            self._instances,
        )
        self._instances.append(instance)
        return instance

    def close(self) -> None:
        """Close every instance, and release the operators."""
        program, self._program = self._program, None
        for instance in list(self._instances):
            instance.close()
        if program is not None:
            program.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_program(self) -> Program:
        if self._program is None:
            raise ClosedError(f"the static model {self.info.name!r} is closed")
        return self._program

    def _checked(self, arena: Any) -> np.ndarray:
        try:
            if isinstance(arena, np.ndarray) and arena.dtype.hasobject:
                raise TypeError("it holds Python objects")
            block = np.frombuffer(arena, np.uint8)
        except (TypeError, ValueError, BufferError) as error:
            raise InputError(f"the arena must be a contiguous buffer of bytes: {error}") from error
        if not block.flags.writeable:
            raise InputError("the arena is read-only")
        if block.size < self.arena_bytes:
            raise InputError(
                f"the arena has {block.size:,} bytes; {self.info.name!r} needs {self.arena_bytes:,}"
            )
        if block.size and block.ctypes.data % ALIGNMENT:
            raise InputError(
                f"the arena is at {block.ctypes.data:#x}; it must be aligned to {ALIGNMENT} bytes"
            )
        return block


class StaticInstance:
    """A static model with its memory, made by `StaticModel.bind`.

    Write into the arrays of `inputs`, call `run`, and read those of `outputs`. They are the same
    arrays for as long as the instance lives, and lie outside the `arena`.
    """

    def __init__(
        self,
        executor: Executor,
        arena: np.ndarray,
        inputs: Sequence[tuple[str, np.ndarray]],
        outputs: Sequence[tuple[str, np.ndarray]],
        siblings: list["StaticInstance"],
    ) -> None:
        self.arena = arena
        self.inputs: Mapping[str, np.ndarray] = MappingProxyType(dict(inputs))
        self.outputs: Mapping[str, np.ndarray] = MappingProxyType(dict(outputs))
        # The engine gets views of its own, which a caller who reshapes an array cannot disturb.
        self._inputs = [x.view() for _, x in inputs]
        self._outputs = [y.view() for _, y in outputs]
        self._executor: Executor | None = executor
        self._seat = Seat()
        self._lock = threading.Lock()
        self._siblings = siblings

    def run(self) -> None:
        """Compute the outputs, on the calling thread."""
        with self._lock:
            if self._executor is None:
                raise ClosedError("the static instance is closed")
            self._executor.run(self._inputs, self._seat, out=self._outputs)

    def close(self) -> None:
        """Wait for a run in progress, and stop using the arena."""
        with self._lock:
            if self._executor is not None:
                self._executor.close()
                self._executor = None
                self._siblings.remove(self)
                self.arena = np.empty(
                    0, np.uint8
                )  # a caller's mmap cannot close while it is viewed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _with_types(infos: Sequence[TensorInfo], types: Sequence[TensorType]) -> tuple[TensorInfo, ...]:
    pairs = zip(infos, types, strict=True)
    return tuple(attrs.evolve(info, dtype=x.dtype, shape=x.shape) for info, x in pairs)


def _zeros(
    infos: Sequence[TensorInfo], types: Sequence[TensorType]
) -> list[tuple[str, np.ndarray]]:
    pairs = zip(infos, types, strict=True)
    return [(info.name, np.zeros(x.shape, x.dtype)) for info, x in pairs]
