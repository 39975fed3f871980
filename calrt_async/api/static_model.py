"""Static memory: a model planned for fixed shapes, run in an arena that the caller may own."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import attrs
import numpy as np

from calrt_async.api.model_info import ModelInfo, describe_model
from calrt_async.api.static_memory import (
    GivenTensors,
    Tensors,
    as_block,
    own_or_given,
    require_aligned,
    require_apart,
)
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

    `weights` is a buffer with a copy of `parameters`, which is then read in place of a private one.
    It must not change while the model is open.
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
        weights: Any = None,
    ) -> None:
        if weights is not None:
            weights = as_block("the weights", weights)
            weights.flags.writeable = False
            require_aligned("the weights", weights)
        registry = OperatorRegistry(operators)
        model = read_model(source, name=name, implements=registry.implements)
        graph = model.graph
        types = list(fixed_types(graph.inputs, shapes or {}).values())

        program = compile_graph(graph, operators=registry, weights=weights)
        try:
            footprint = program.measure(types)
        except BaseException:
            program.close()
            raise
        self._program: Program | None = program
        self._instances: list[StaticInstance] = []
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

    def bind(
        self,
        arena: Any = None,
        *,
        inputs: GivenTensors | None = None,
        outputs: GivenTensors | None = None,
    ) -> "StaticInstance":
        """Make an instance that keeps its activations in `arena`, or else in a new one.

        `arena` is any writable, contiguous buffer. It holds nothing between runs, so instances that
        never run at the same time can share one. `inputs` and `outputs` are arrays to use in place:
        some by name or index, or all in a list. The instance makes the others.
        """
        program = self._open_program()
        block = self.new_arena() if arena is None else self._checked(arena)
        given = own_or_given("input", self.info.inputs, inputs)
        results = own_or_given("output", self.info.outputs, outputs)
        require_apart(
            read={f"input {name!r}": x for name, x in given.items()}
            | {"the weights": program.weights},
            written={f"output {name!r}": y for name, y in results.items()}
            | {"the arena": block[: self.arena_bytes]},
        )
        instance = StaticInstance(
            Executor(program, arena=block), block, given, results, self._instances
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
        block = as_block("the arena", arena)
        if not block.flags.writeable:
            raise InputError("the arena is read-only")
        if block.size < self.arena_bytes:
            raise InputError(
                f"the arena has {block.size:,} bytes; {self.info.name!r} needs {self.arena_bytes:,}"
            )
        require_aligned("the arena", block)
        return block


class StaticInstance:
    """A static model with its memory, made by `StaticModel.bind`.

    Write into the arrays of `inputs`, call `run`, and read those of `outputs`, by name or by index.
    They are the same arrays for as long as the instance lives, and lie outside the `arena`.
    """

    def __init__(
        self,
        executor: Executor,
        arena: np.ndarray,
        inputs: Tensors,
        outputs: Tensors,
        siblings: list["StaticInstance"],
    ) -> None:
        self.arena = arena
        self.inputs: Mapping[Any, np.ndarray] = MappingProxyType(inputs)
        self.outputs: Mapping[Any, np.ndarray] = MappingProxyType(outputs)
        # The engine gets views of its own, which a caller who reshapes an array cannot disturb.
        self._inputs = [x.view(np.ndarray) for x in inputs.in_order()]
        self._outputs = [y.view(np.ndarray) for y in outputs.in_order()]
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
