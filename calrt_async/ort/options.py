"""`SessionOptions` and `RunOptions`. An attribute without a docstring has no effect."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import attrs
import numpy as np

from calrt_async.core.arguments import whole_number
from calrt_async.ort import errors
from calrt_async.ort.errors import InputRuntimeError
from calrt_async.scheduler.future import Future

T = TypeVar("T")


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtExecutionProviderDevicePolicy(enum.IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


class StopFlag:
    """Cancels the futures that it watches, for as long as it is raised.

    It takes no lock, so that a signal handler may raise it. Each side writes before it reads what
    the other writes, so at least one of them cancels a future that comes at the same moment.
    """

    def __init__(self) -> None:
        self.raised = False
        self._watched: set[Future[Any]] = set()

    def set(self, raised: bool) -> None:
        self.raised = raised
        for future in self._watched.copy() if raised else ():
            future.cancel()

    def watch(self, future: Future[T]) -> Future[T]:
        self._watched.add(future)
        future._when_done(lambda: self._watched.discard(future))
        if self.raised:
            future.cancel()
        return future


@attrs.define(eq=False, kw_only=True)
class SessionOptions:
    """How to make a session, which keeps a copy."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    """A session refuses True."""
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    """A session refuses any path."""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    # These are replaced and never changed, so that a shallow copy keeps what it had.
    _config: Mapping[str, str] = attrs.field(factory=dict, init=False, repr=False)
    _initializers: Mapping[str, np.ndarray] = attrs.field(factory=dict, init=False, repr=False)
    _sizes_by_name: Mapping[str, int] = attrs.field(factory=dict, init=False, repr=False)
    _sizes_by_denotation: Mapping[str, int] = attrs.field(factory=dict, init=False, repr=False)
    _providers: tuple[tuple[str, dict[str, Any]], ...] = attrs.field(
        default=(), init=False, repr=False
    )
    _stop: StopFlag = attrs.field(factory=StopFlag, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._config = {**self._config, key: value}

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self._config, key)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        """Fix every dimension of the inputs that has this name."""
        self._sizes_by_name = {**self._sizes_by_name, name: whole_number("size", size, least=0)}

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        """Fix every dimension of the inputs that has this denotation, in any case."""
        size = whole_number("size", size, least=0)
        self._sizes_by_denotation = {**self._sizes_by_denotation, denotation.lower(): size}

    def add_initializer(self, name: str, value: Any, /) -> None:
        """Use this `OrtValue` in place of the model's initializer. Each session copies it."""
        self._initializers = {**self._initializers, name: np.asarray(value)}

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any], /) -> None:
        """Use these `OrtValue`s in place of initializers that lie in other files."""
        if len(names) != len(values):
            raise InputRuntimeError(f"{len(names)} names came with {len(values)} initializers")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_provider(self, name: str, options: Mapping[str, Any], /) -> None:
        """For a session that is given no providers."""
        self._providers += ((name, dict(options)),)

    def has_providers(self) -> bool:
        return bool(self._providers)

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy, /) -> None:
        """No effect: every policy would choose the one provider."""

    def set_load_cancellation_flag(self, value: bool, /) -> None:
        """Make the loads with these options raise `ModelLoadCanceled`, from any thread."""
        self._stop.set(value)

    def clear_ep_context_data_read_func(self) -> None:
        """No effect: none can be set."""

    def register_custom_ops_library(self, path: str, /) -> NoReturn:
        raise errors.NotImplemented(
            f"cannot use {path!r}: libraries of ONNX Runtime's operators are not supported; "
            "write a custom operator with calrt_async.operators"
        )

    def add_external_initializers_from_files_in_memory(self, *files: object) -> NoReturn:
        raise errors.NotImplemented(
            "files in memory are not supported; load the model by its path, or use "
            "add_external_initializers"
        )

    def add_provider_for_devices(self, *arguments: object) -> NoReturn:
        raise errors.NotImplemented(_NO_EP_DEVICES)

    def set_provider_selection_policy_delegate(self, *arguments: object) -> NoReturn:
        raise errors.NotImplemented(_NO_EP_DEVICES)

    def set_ep_context_data_read_func(self, *arguments: object, **keywords: object) -> NoReturn:
        raise errors.NotImplemented(_NO_EP_CONTEXT)

    def _check(self) -> None:
        """Refuse what asks for an effect that a session cannot have."""
        if self.optimized_model_filepath:
            raise errors.NotImplemented(
                "optimized_model_filepath is not supported: the optimised model is not ONNX; "
                "`calrt compile` writes a calbin"
            )
        if self.enable_profiling:
            raise errors.NotImplemented(
                "enable_profiling is not supported; use `calrt profile` or Runtime.trace"
            )
        for key, reason in _REFUSED_ENTRIES.items():
            if self._config.get(key) == "1":
                raise errors.NotImplemented(f"cannot honour {key!r}: {reason}")


_NO_EP_DEVICES = "ONNX Runtime's devices are not supported; use the provider option 'calrt.device'"
_NO_EP_CONTEXT = "EP context models are not supported; `calrt compile` writes a calbin"
_REFUSED_ENTRIES = {
    "ep.context_enable": _NO_EP_CONTEXT,
    "session.disable_cpu_ep_fallback": (
        "there is only the CPU provider; its option 'calrt.strict' keeps all nodes on the device"
    ),
}


@attrs.define(eq=False, kw_only=True)
class RunOptions:
    """How to run. Any number of runs may share one."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    _config: dict[str, str] = attrs.field(factory=dict, init=False, repr=False)
    _stop: StopFlag = attrs.field(factory=StopFlag, init=False, repr=False)

    @property
    def terminate(self) -> bool:
        """True, from any thread, stops the runs with these options, and refuses further ones."""
        return self._stop.raised

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._stop.set(bool(value))

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._config[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self._config, key)

    def add_active_adapter(self, adapter: object, /) -> NoReturn:
        raise errors.NotImplemented("LoRA adapters are not supported; feed their weights as inputs")


def _entry(config: Mapping[str, str], key: str) -> str:
    if key not in config:
        raise InputRuntimeError(f"the options have no configuration entry {key!r}")
    return config[key]
