"""`InferenceSession`: a `Model` of the default runtime, behind ONNX Runtime's methods."""

import copy
import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NoReturn, Self

from numpy import ndarray

from calrt_async.api.default_runtime import default_runtime
from calrt_async.api.model import Model
from calrt_async.core.collector import collecting_seldom
from calrt_async.errors import CalrtError, InputError
from calrt_async.ort import environment, errors
from calrt_async.ort.binding import IOBinding
from calrt_async.ort.metadata import ModelMetadata, NodeArg
from calrt_async.ort.options import RunOptions, SessionOptions, StopFlag
from calrt_async.ort.providers import CPU, ProviderOptions, Providers, load_arguments, own_options
from calrt_async.ort.reading import SessionModel, read_for_session
from calrt_async.ort.values import OrtValue, convert_feed
from calrt_async.scheduler.chores import Chores
from calrt_async.scheduler.future import CancelledError, Future, result_or_cancel
from calrt_async.scheduler.outputs import Outputs

log = logging.getLogger(__name__)

Names = Iterable[str] | None
Feed = Mapping[str, Any]

_TERMINATED = "Exiting due to terminate flag being set to true."  # Callers look for these words.
_MAX_CALLBACK_THREADS = 16


class InferenceSession:
    """A model that is ready to run. Any thread may use it, and so may a forked child.

    Of the keywords, only `enable_fallback` has an effect: without it, a malformed list of
    providers is an error, and not a warning.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            kind = type(path_or_bytes).__name__
            raise errors.InputTypeError(f"a model is given as a path or bytes, not {kind}")
        _require(sess_options, SessionOptions, "sess_options")
        file = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        # Libraries read these two, private though they are in ONNX Runtime.
        self._model_path = file if isinstance(file, str) else None
        self._model_bytes = file if isinstance(file, bytes) else None
        fallback = bool(int(kwargs.get("enable_fallback", 1)))
        self._options = options = copy.copy(sess_options) or SessionOptions()
        options._check()
        if not providers and options._providers:
            providers, provider_options = options._providers, None
        chosen = own_options(providers, provider_options, fallback=fallback)
        self._file = self._on_a_loader(partial(_read, file, options, environment.seed))
        self._load(chosen)
        options._stop = StopFlag()  # The flag was for this load, not for one after a fork.
        self._reloading: dict[int, threading.Lock] = {}

        source = self._file.source
        self._outputs = {info.name: info for info in source.graph.outputs}
        self._output_names = [info.name for info in source.graph.outputs]
        self._tensor_dtypes = {
            info.name: info.dtype
            for info in (*source.graph.inputs, *source.overridable)
            if info.dtype is not None and not info.sequence
        }

    @property
    def model(self) -> Model:
        """The model behind the session, for `await session.model.infer(feed)`."""
        if self._model.closed and self._process != os.getpid():
            # A forked child has no threads to run its parent's model. It has a lock of its own,
            # since its parent's may be held.
            with self._reloading.setdefault(os.getpid(), threading.Lock()):
                if self._process != os.getpid():
                    self._load(self._provider_options)
        return self._model

    def run(
        self, output_names: Names, input_feed: Feed, run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all of them. They are the caller's to keep and to write to."""
        model = self.model
        try:
            names, feed = self._request(output_names, input_feed)
            if run_options is None:
                outputs = model.infer_sync(feed)
            else:
                _check_not_terminated(run_options)
                started = model._start(feed)
                if isinstance(started, Future):
                    started = result_or_cancel(run_options._stop.watch(started))
                outputs = started
        except CalrtError as error:
            raise self._run_error(error, input_feed) from None
        return _select(outputs, names)

    def run_async(
        self,
        output_names: Names,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Return at once, and call `callback(results, user_data, err)` on another thread.

        `err` is empty, or says why there are no results. The callback may block, and run models.
        """
        model, names = self.model, self._output_names
        _require(run_options, RunOptions, "run_options")
        if not callable(callback):
            raise errors.InputTypeError(f"the callback cannot be called: {callback!r}")
        self._check_complete(input_feed)
        future: Future[Outputs]
        try:
            names, feed = self._request(output_names, input_feed)
            future = model._submit_item(0, feed)
        except CalrtError as error:
            future = Future()
            future._fail(error)
        if run_options is not None:
            run_options._stop.watch(future)
        answer = partial(_call_back, callback, user_data, future, names)
        future._when_done(partial(_hand_over, self._callbacks, answer))

    def run_with_ort_values(
        self,
        output_names: Names,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, with `OrtValue`s for results."""
        names = self._names(output_names)
        results = self.run(names, input_dict_ort_values, run_options)
        return [
            OrtValue(y, None if isinstance(y, ndarray) else self._outputs[name])
            for name, y in zip(names, results, strict=True)
        ]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if not iobinding._outputs:
            raise errors.BindingFailed("no output is bound")
        try:
            results = self.run_with_ort_values(iobinding._outputs, iobinding._inputs, run_options)
        except CalrtError as error:
            raise errors.BindingFailed(str(error)) from error
        iobinding._deliver(results)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._file.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._file.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._file.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._file.metadata)

    def get_session_options(self) -> SessionOptions:
        return copy.copy(self._options)

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        """Those that have an effect: the ones that start with "calrt."."""
        return {CPU: dict(self._provider_options)}

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Load the model again, if its options change. A failure leaves the session as it was."""
        chosen = own_options(providers, provider_options, fallback=False)
        if chosen != self._provider_options:
            self._load(chosen)

    def disable_fallback(self) -> None:
        """No effect: a run that fails is never tried on another provider."""

    def enable_fallback(self) -> None:
        """No effect: a run that fails is never tried on another provider."""

    def end_profiling(self) -> str:
        """No file's name, since profiling cannot be on."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> NoReturn:
        raise errors.InputTypeError("cannot pickle an InferenceSession; pass its path instead")

    def _load(self, provider_options: dict[str, Any]) -> None:
        load = partial(default_runtime()._load, self._file.source)
        self._model = self._on_a_loader(partial(load, **load_arguments(provider_options)))
        self._provider_options = provider_options
        # Workers settle the futures, and must not wait for a callback.
        self._callbacks = Chores("calrt-callback", _MAX_CALLBACK_THREADS)
        self._process = os.getpid()

    def _on_a_loader(self, work: Callable[[], Any]) -> Any:
        try:
            loading = default_runtime()._supervisor.start_load(work)
            return result_or_cancel(self._options._stop.watch(loading))
        except CancelledError:
            raise errors.ModelLoadCanceled("the load was cancelled by its options") from None
        except CalrtError as error:
            raise errors.translate(error, bad_input=errors.InvalidArgument) from None

    def _request(self, output_names: Names, feed: Feed) -> tuple[list[str], Feed]:
        if type(feed) is not dict:
            _require_feed(feed)
        for x in feed.values():
            if type(x) is not ndarray or x.dtype.hasobject:
                feed = convert_feed(feed, self._tensor_dtypes)
                break
        return self._names(output_names), feed

    def _names(self, output_names: Names) -> list[str]:
        if not output_names:
            return self._output_names
        if isinstance(output_names, str):
            raise errors.InputTypeError(f"output_names must be a list, not {output_names!r}")
        names = list(output_names)
        for name in names:
            if not isinstance(name, str):
                raise errors.InputTypeError(f"output_names must hold names, not {name!r}")
            if name not in self._outputs:
                known = ", ".join(map(repr, self._outputs))
                raise errors.InvalidArgument(f"unknown output {name!r}; the outputs are: {known}")
        return names

    def _check_complete(self, feed: Feed) -> None:
        _require_feed(feed)
        inputs = self._file.source.graph.inputs
        if missing := [info.name for info in inputs if info.name not in feed and not info.optional]:
            raise errors.InputValueError(
                f"Required inputs ({missing}) are missing from input feed ({list(feed)})."
            ) from None

    def _run_error(self, error: CalrtError, feed: Feed) -> CalrtError:
        """Who is to blame is only worked out now, so that a good run does not pay for it."""
        if isinstance(error, CancelledError):
            return errors.Fail(_TERMINATED)
        self._check_complete(feed)
        try:
            self._model._check(convert_feed(feed, self._tensor_dtypes))
        except InputError:
            return errors.translate(error, bad_input=errors.InvalidArgument)
        return errors.translate(error, bad_input=errors.NodeFailed)


@collecting_seldom()
def _read(file: str | bytes, options: SessionOptions, seed: int | None) -> SessionModel:
    return read_for_session(file, options, seed, default_runtime()._manager.operators().implements)


def _select(outputs: Outputs, names: list[str]) -> list[Any]:
    values = outputs._values
    if len(names) > 1 and len(set(names)) < len(names):
        return [copy.deepcopy(values[name]) for name in names]
    return [values[name] for name in names]


def _hand_over(threads: Chores, call: Callable[[], None]) -> None:
    try:
        threads.start(call)
    except RuntimeError:  # No thread can start, as at the interpreter's exit.
        call()


def _call_back(
    callback: Callable[[list[Any], Any, str], object],
    user_data: Any,
    future: Future[Outputs],
    names: list[str],
) -> None:
    if (error := future.exception()) is None:
        results, err = _select(future.result(), names), ""
    else:
        results, err = [], _TERMINATED if isinstance(error, CancelledError) else str(error)
    try:
        callback(results, user_data, err)
    except Exception:
        log.exception("the callback of run_async failed")


def _check_not_terminated(options: RunOptions) -> None:
    _require(options, RunOptions, "run_options")
    if options.terminate:
        raise errors.Fail(_TERMINATED)


def _require_feed(feed: object) -> None:
    if not isinstance(feed, Mapping):
        raise errors.InputTypeError(f"the inputs must be a dict by name, not {type(feed).__name__}")


def _require(value: object, kind: type, name: str) -> None:
    if value is not None and not isinstance(value, kind):
        given = f"{type(value).__module__}.{type(value).__name__}"
        raise errors.InputTypeError(f"{name} must be calrt_async.ort.{kind.__name__}, not {given}")
