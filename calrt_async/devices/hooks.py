"""One backend's hooks, bound once so that a call costs little and reaches no other backend."""

import contextvars
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs
import pluggy

from calrt_async.backend import hookspecs
from calrt_async.devices.request import Pausing
from calrt_async.errors import CalrtError, DeviceError, DeviceMemoryError, Interrupted

Hook = Callable[..., Any]


@attrs.frozen
class Hooks:
    """Each takes the arguments of its spec by position, or is None if the backend lacks it."""

    discover: Hook
    open: Hook
    configure: Hook
    infer: Hook | None
    submit: Hook | None
    close: Hook | None
    reset: Hook | None
    set_power_mode: Hook | None
    simulator: Hook | None
    allocate: Hook | None
    free: Hook | None
    copy_to_device: Hook | None
    copy_from_device: Hook | None
    memory_usage: Hook | None
    refuse_nodes: Hook | None
    release: Hook | None
    infer_resident: Hook | None
    output_types: Hook | None
    activation_bytes: Hook | None
    infer_brief: Hook | None
    step: Hook | None
    step_brief: Hook | None
    infer_wrappers: Sequence[pluggy.HookImpl] = ()
    """Those of `calrt_infer`, innermost first, for `around`."""


def bind_hooks(manager: pluggy.PluginManager, plugin: object, owner: str) -> Hooks:
    """Bind `plugin`'s hooks. Their failures are reported under the name `owner`."""
    names = [name for name in attrs.fields_dict(Hooks) if hasattr(hookspecs, f"calrt_{name}")]
    bound: dict[str, Any] = {n: bind_hook(manager, plugin, f"calrt_{n}", owner) for n in names}
    of_infer, of_submit, of_step = (
        [each for each in caller.get_hookimpls() if _is_wrapper(each)]
        for caller in (manager.hook.calrt_infer, manager.hook.calrt_submit, manager.hook.calrt_step)
    )
    if of_infer or (of_submit and bound["submit"]):
        bound["infer_brief"] = None  # A wrapper expects to see every request.
        bound["step"] = bound["step"] if of_step else None
    if of_step or not bound["step"]:
        bound["step_brief"] = None
    if of_infer and not of_submit and bound["infer"]:
        bound["submit"] = None  # One that knows only `calrt_infer` may expect to stay on a thread.
    return Hooks(**bound, infer_wrappers=of_infer)


def bind_hook(manager: pluggy.PluginManager, plugin: object, name: str, owner: str) -> Hook | None:
    implementations = getattr(manager.hook, name).get_hookimpls()
    wrappers = [each for each in implementations if _is_wrapper(each)]
    plain = [each for each in implementations if each not in wrappers]
    own = next((each for each in plain if each.plugin is plugin), None)
    if own is None:
        return None
    parameters = tuple(inspect.signature(getattr(hookspecs, name)).parameters)
    if wrappers:
        others = [each.plugin for each in plain if each.plugin is not plugin]
        call = _through_wrappers(manager.subset_hook_caller(name, others), parameters)
    else:
        call = _direct(own.function, (*own.argnames, *own.kwargnames), parameters)
    return _with_typed_errors(call, f"{owner}: {name}")


def _is_wrapper(implementation: pluggy.HookImpl) -> bool:
    return implementation.wrapper or implementation.hookwrapper


def _direct(function: Hook, taken: Collection[str], parameters: tuple[str, ...]) -> Hook:
    if taken == parameters:
        return function
    wanted = [(name, index) for index, name in enumerate(parameters) if name in taken]
    return lambda *arguments: function(**{name: arguments[index] for name, index in wanted})


def _through_wrappers(caller: pluggy.HookCaller, parameters: tuple[str, ...]) -> Hook:
    gives_list = caller.spec is not None and not caller.spec.opts.get("firstresult")

    def call(*arguments: Any) -> Any:
        result = caller(**dict(zip(parameters, arguments, strict=True)))
        return next(iter(result), None) if gives_list else result

    return call


def _with_typed_errors(hook: Hook, label: str) -> Hook:
    def call(*arguments: Any) -> Any:
        try:
            return hook(*arguments)
        except (CalrtError, Interrupted):
            raise
        except (Exception, SystemExit) as error:
            raise typed_error(error, label) from error

    return call


def typed_error(error: BaseException, label: str) -> BaseException:
    """What a plugin's exception becomes. `label` names the device and the hook."""
    if isinstance(error, CalrtError | Interrupted):
        return error
    typed = DeviceError(f"{label} raised {type(error).__name__}: {error}")
    if isinstance(error, MemoryError):
        typed = DeviceMemoryError(f"{label} ran out of memory: {error}")
    typed.__cause__ = error
    return typed


def around(
    wrappers: Sequence[pluggy.HookImpl],
    arguments: Mapping[str, Any],
    work: Pausing[Any],
    label: str,
) -> Pausing[Any]:
    """Put hook wrappers around work that pauses, which pluggy's own call cannot do."""
    for wrapper in wrappers:
        work = _wrapped(wrapper, arguments, work, label)
    return work


def _wrapped(
    wrapper: pluggy.HookImpl, arguments: Mapping[str, Any], work: Pausing[Any], label: str
) -> Pausing[Any]:
    # The wrapper's two halves may run on different threads, so it gets a context to itself.
    run = contextvars.copy_context().run
    halves: Any = wrapper.function(*[arguments[name] for name in wrapper.argnames])

    def resume(step: Hook, value: Any) -> tuple[bool, Any]:
        try:
            return False, run(step, value)
        except StopIteration as end:
            return True, end.value

    step = _with_typed_errors(resume, label)
    if step(halves.send, None)[0]:
        raise DeviceError(f"{label} has a wrapper that does not yield")
    outcome: pluggy.Result[Any]
    try:
        outcome = pluggy.Result((yield from work), None)
    except Exception as error:
        outcome = pluggy.Result(None, error)
    if wrapper.hookwrapper:  # pluggy's older style, which changes the outcome in place
        ended, _ = step(halves.send, outcome)
        result = step(lambda _: outcome.get_result(), None)[1]
    elif outcome.exception is None:
        ended, result = step(halves.send, outcome.get_result())
    else:
        ended, result = step(halves.throw, outcome.exception)
    if not ended:
        raise DeviceError(f"{label} has a wrapper that yields twice")
    return result
