"""Errors that both ONNX Runtime's handlers and this runtime's catch.

ONNX Runtime often raises one of several classes for a kind of fault, by the place that notices it.
Ours then derives from all of them.
"""

from calrt_async.errors import CalrtError, DeviceError, InputError, ModelError, UnsupportedError


class Fail(CalrtError):
    """A load or a run failed, or the run was terminated."""


class InvalidArgument(InputError):
    """A name, type or shape is not one that the model has."""


class NoSuchFile(ModelError):
    """The model's path leads nowhere."""


class InvalidProtobuf(ModelError):
    """The file is not an ONNX model."""


class InvalidGraph(ModelError):
    """The model's graph cannot run."""


class NotImplemented(UnsupportedError):
    """An operator or an option is not supported."""


class RuntimeException(CalrtError):
    """A node failed."""


class EPFail(DeviceError):
    """The device failed."""


class ModelLoadCanceled(CalrtError):
    """`SessionOptions.set_load_cancellation_flag` stopped the load."""


class EngineError(CalrtError):
    """Never raised, but handlers name it."""


class ModelLoaded(CalrtError):
    """Never raised, but handlers name it."""


class NoModel(CalrtError):
    """Never raised, but handlers name it."""


class InvalidModel(InvalidGraph, InvalidProtobuf, InvalidArgument, Fail):
    """Any `ModelError`."""


class UnsupportedModel(NotImplemented, InvalidGraph, Fail):
    """Any `UnsupportedError`."""


class NodeFailed(Fail, InvalidArgument, RuntimeException):
    """The inputs were accepted, but a node cannot take what they lead to."""


class InputValueError(InputError, ValueError):
    """An `InputError` where ONNX Runtime raises `ValueError`."""


class InputTypeError(InputError, TypeError):
    """An `InputError` where ONNX Runtime raises `TypeError`."""


class InputRuntimeError(InvalidArgument, RuntimeError):
    """An `InputError` where ONNX Runtime raises `RuntimeError`."""


class UnavailableDevice(NotImplemented, RuntimeError):
    """A value is to lie elsewhere than in the host's memory."""


class BindingFailed(Fail, RuntimeError):
    """Any failure of a run with an `IOBinding`."""


def translate(error: CalrtError, *, bad_input: type[CalrtError]) -> CalrtError:
    """What a session raises for one of the runtime's errors."""
    if type(error).__module__ == __name__:
        return error
    kinds = {
        InputError: bad_input,
        ModelError: InvalidModel,
        UnsupportedError: UnsupportedModel,
        DeviceError: EPFail,
    }
    return next((new for old, new in kinds.items() if isinstance(error, old)), Fail)(str(error))
