"""`IOBinding`: inputs and outputs that are named ahead of a run, in the host's memory."""

import copy
import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from calrt_async.ort.errors import InputRuntimeError, InputValueError
from calrt_async.ort.values import OrtValue, dtype_of, require_cpu


class IOBinding:
    """It saves no time here: a run copies its results into the memory that is bound."""

    def __init__(self, session: Any) -> None:
        inputs = (*session.get_inputs(), *session.get_overridable_initializers())
        self._input_names = {each.name for each in inputs}
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._input_names:
            raise InputRuntimeError(f"the model has no input {name!r}")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """The caller keeps the memory at `buffer_ptr` alive."""
        require_cpu(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = self._results[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run gives a new value."""
        require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
            self._results.pop(name, None)
        elif element_type is None or shape is None:
            raise InputValueError("a buffer_ptr needs its element_type and shape")
        else:
            self.bind_ortvalue_output(name, OrtValue(_array_at(buffer_ptr, element_type, shape)))

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        if missing := [name for name in self._outputs if name not in self._results]:
            raise InputRuntimeError(f"output {missing[0]!r} has no value before a run")
        return [self._results[name] for name in self._outputs]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(value._value) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """No effect: no copy is ever under way."""

    def synchronize_outputs(self) -> None:
        """No effect: no copy is ever under way."""

    def _deliver(self, results: Sequence[OrtValue]) -> None:
        """Take a result for each bound output. If one does not fit, none is written."""
        fresh = dict(zip(self._outputs, results, strict=True))
        bound = {name: x.numpy() for name, x in self._outputs.items() if x is not None}
        for name, room in bound.items():
            y = fresh[name].numpy()
            if (y.dtype, y.shape) != (room.dtype, room.shape) or not room.flags.writeable:
                raise InputRuntimeError(
                    f"output {name!r} needs writable memory for {y.dtype} {list(y.shape)}, but is "
                    f"bound to {room.dtype} {list(room.shape)}"
                )
        for name, room in bound.items():
            room[...] = fresh.pop(name).numpy()
        self._results.update(fresh)


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> np.ndarray:
    dtype, size = dtype_of(element_type), math.prod(shape)
    if dtype.hasobject or min(shape, default=0) < 0 or (size and not address):
        raise InputRuntimeError(f"cannot bind {dtype} {list(shape)} at address {address}")
    if not size:
        return np.empty(shape, dtype)
    memory = (ctypes.c_byte * (size * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)
