"""A model's inputs and outputs in device memory, and the request that runs between them."""

import numbers
import weakref
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np

from calrt_async.backend.types import DeviceTensor
from calrt_async.core.graph import ModelSource
from calrt_async.core.tensors import TensorInfo, TensorType
from calrt_async.devices.buffers.storage import Storage
from calrt_async.devices.buffers.tensor import BufferTensor
from calrt_async.devices.fixed_shapes import Shapes, fixed_types, has_fixed_shape
from calrt_async.devices.open_device import OpenDevice
from calrt_async.errors import InputError

_UINT32_MAX = 2**32 - 1


class _UnknownName(InputError, KeyError):
    """Also a KeyError, which `in` and `get` of a mapping rely on."""

    def __str__(self) -> str:
        return self.args[0]  # a KeyError would put it in quotes


class Home(Protocol):
    """The model and the memory that buffers are made for: a `Deployment`, or `OnHost`."""

    source: ModelSource
    device: OpenDevice
    buffers: weakref.WeakSet[Any]

    def output_types(self, inputs: Sequence[TensorType]) -> Sequence[TensorType] | None: ...


class _Future(Protocol):
    def __await__(self) -> Generator[Any, Any, Any]: ...
    def result(self, timeout: float | None = None) -> Any: ...


class _Lifetime:
    """What a buffer and its tensors all refer to, so that it is dropped with the last of them."""


class _Buffer(Mapping[str, BufferTensor]):
    def __init__(self, kind: str, home: Home, types: Mapping[str, TensorType]) -> None:
        self._home = home
        self._storage = Storage(
            f"the {kind} buffer of {home.source.name!r}",
            home.device,
            {name: tensor.nbytes for name, tensor in types.items()},
        )
        self._lifetime = _Lifetime()
        self._storage.release_with(self._lifetime)
        home.buffers.add(self._storage)
        self._tensors = {
            name: BufferTensor(name, tensor, self._storage, self._lifetime)
            for name, tensor in types.items()
        }

    @property
    def device(self) -> str:
        return self._storage.device.name

    @property
    def in_flight(self) -> bool:
        """Whether a request holds the buffer. A cancelled one does until it has really stopped."""
        return self._storage.in_flight

    def release(self) -> None:
        """Give the memory back: now, or else when the request that holds it ends."""
        self._storage.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __getitem__(self, name: str) -> BufferTensor:
        if name not in self._tensors:
            raise _unknown("tensor", name, self._tensors)
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {list(self._tensors)} on {self.device}>"

    def _on_device(self, name: str) -> DeviceTensor:
        tensor = self._tensors[name]
        return DeviceTensor(self._storage.addresses[name], tensor.dtype, tensor.shape)


class Csrs(Mapping[str, int]):
    """The uint32 registers of an input buffer. They start at 0; a request captures their values."""

    def __init__(self, declared: Sequence[TensorInfo], storage: Storage) -> None:
        self._declared = {info.name: info for info in declared}
        self._values = dict.fromkeys(self._declared, 0)
        self._storage = storage

    def __getitem__(self, name: str) -> int:
        if name not in self._values:
            raise _unknown("CSR", name, self._values)
        return self._values[name]

    def __setitem__(self, name: str, value: int) -> None:
        if name not in self._values:
            raise _unknown("CSR", name, self._values)
        self._storage.check_alive()
        most = min(_UINT32_MAX, int(np.iinfo(self._declared[name].dtype).max))
        if not isinstance(value, numbers.Integral) or not 0 <= value <= most:
            raise InputError(f"CSR {name!r} takes a whole number from 0 to {most}, not {value!r}")
        self._values[name] = int(value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<Csrs {self._values}>"

    def _capture(self) -> dict[str, np.ndarray]:
        """Each register as the one-element input that it stands for."""
        return {
            name: np.full((1,) * len(info.shape or ()), self._values[name], info.dtype)
            for name, info in self._declared.items()
        }


class InputBuffer(_Buffer):
    """A model's input tensors in device memory, by name, and its CSRs.

    Made by `Model.input_buffer` or `Calbin.input_buffer`; a context manager that releases it.
    """

    def __init__(self, home: Home, shapes: Shapes | None = None) -> None:
        source = home.source
        tensors = [info for info in source.graph.inputs if info.name not in source.csrs]
        super().__init__("input", home, fixed_types(tensors, shapes or {}))
        registers = [info for info in source.graph.inputs if info.name in source.csrs]
        self._csrs = Csrs(registers, self._storage)

    @property
    def csrs(self) -> Csrs:
        return self._csrs

    def _input_types(self) -> list[TensorType]:
        types = {name: TensorType.of(value) for name, value in self._csrs._capture().items()}
        types |= {name: TensorType(x.dtype, x.shape) for name, x in self._tensors.items()}
        return [types[info.name] for info in self._home.source.graph.inputs]


class OutputBuffer(_Buffer):
    """A model's output tensors in device memory, by name.

    Made by `Model.output_buffer` or `Calbin.output_buffer`; a context manager that releases it.
    """

    def __init__(self, inputs: InputBuffer, shapes: Shapes | None = None) -> None:
        _require(inputs, InputBuffer)
        inputs._storage.check_alive()
        home, shapes = inputs._home, shapes or {}
        declared: Sequence[TensorInfo] = home.source.graph.outputs
        if not all(_is_settled(info, shapes) for info in declared):
            planned = home.output_types(inputs._input_types())
            if planned is not None:
                declared = [
                    info if _is_settled(info, shapes) else TensorInfo(info.name, y.dtype, y.shape)
                    for info, y in zip(declared, planned, strict=True)
                ]
        super().__init__("output", home, fixed_types(declared, shapes))
        self._last_request: tuple[_Future, _Future] | None = None
        """The moment that it hands the buffers back, and its outcome."""

    async def wait(self) -> Any:
        """Wait until the last request into this buffer has let go of it, and give its outcome.

        Cancelling the wait leaves the request running.
        """
        landed, outcome = self._require_request()
        await landed
        return await outcome

    def wait_sync(self, *, timeout: float | None = None) -> Any:
        """Like `wait`, but blocking. A `TimeoutError` leaves the request running."""
        landed, outcome = self._require_request()
        landed.result(timeout)
        return outcome.result()

    def _require_request(self) -> tuple[_Future, _Future]:
        if self._last_request is None:
            raise InputError(f"no request has been submitted into {self._storage.label}")
        return self._last_request


class BufferJob:
    """One request's hold on its buffers, from `claim` until `finish`."""

    def __init__(
        self, inputs: InputBuffer, outputs: OutputBuffer, on_finish: Callable[[], object]
    ) -> None:
        _require(inputs, InputBuffer)
        _require(outputs, OutputBuffer)
        if inputs._home is not outputs._home:
            raise InputError(f"{inputs!r} and {outputs!r} are not of one model on one device")
        self.home, self._on_finish = inputs._home, on_finish
        self._buffers = inputs, outputs

    def claim(self) -> None:
        """Put the buffers in flight, and note where their tensors are."""
        inputs, outputs = self._buffers
        inputs._storage.claim_with(outputs._storage, self)
        graph, registers = self.home.source.graph, inputs.csrs._capture()
        self.inputs: list[Any] = [
            registers[info.name] if info.name in registers else inputs._on_device(info.name)
            for info in graph.inputs
        ]
        self.outputs = [outputs._on_device(info.name) for info in graph.outputs]

    def finish(self) -> None:
        """Hand the buffers back. No worker may touch them any more. Later calls do nothing."""
        for buffer in self._buffers:
            buffer._storage.land(self)
        self._on_finish()


def _unknown(kind: str, name: object, known: Collection[str]) -> InputError:
    names = ", ".join(map(repr, known)) or "none"
    return _UnknownName(f"there is no {kind} {name!r}; there are: {names}")


def _require(buffer: object, kind: type) -> None:
    if not isinstance(buffer, kind):
        raise InputError(f"expected an {kind.__name__}, not {type(buffer).__name__}")


def _is_settled(info: TensorInfo, shapes: Shapes) -> bool:
    """Whether the tensor needs no plan: its type is known, or it cannot be in a buffer anyway."""
    known = info.dtype is not None and (info.name in shapes or has_fixed_shape(info))
    return known or info.sequence
