"""Chat templates, rendered as transformers does. They are a stranger's code.

Jinja's sandbox keeps a template from Python's objects. An allowance keeps it from running or
growing without end: each loop, and each value that is made or written, is paid for by its size.
"""

import json
from collections.abc import Mapping, Sequence, Sized
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from calrt_async.errors import InputError, ModelError

ALLOWANCE = 1 << 28
"""In characters, for one rendering."""
_OPERATION = 256
_METER = "the allowance"  # No template can spell a name with a blank.


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._special_tokens = special_tokens
        sandbox = _Sandbox(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, loopcontrols],
            optimized=False,  # It would work out constant expressions unmetered.
        )
        sandbox.filters.update(tojson=_to_json, paid=_paid)
        sandbox.globals.update(raise_exception=_refuse, strftime_now=_now)
        del sandbox.globals["lipsum"]
        try:
            metered = _Metering().visit(sandbox.parse(source))
            self._template = sandbox.from_string(metered.set_environment(sandbox))
        except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:
            raise ModelError(f"the chat template is malformed: {error}") from error

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation so far, up to where the assistant's answer begins."""
        variables = {"messages": messages, "add_generation_prompt": True, _METER: _Meter()}
        try:
            return self._template.render(
                {**self._special_tokens, **variables}, tools=None, documents=None
            )
        except InputError:
            raise
        except Exception as error:
            raise ModelError(f"the chat template failed: {error}") from error


class _Meter:
    def __init__(self) -> None:
        self._left = ALLOWANCE

    def _pay(self, amount: int) -> None:
        self._left -= _OPERATION + amount
        if self._left < 0:
            raise jinja2.TemplateRuntimeError("it does too much work, or makes too much text")


@jinja2.pass_context
def _paid(context: Context, value: Any, is_argument: bool = False) -> Any:
    if isinstance(value, int):
        amount = abs(value) if is_argument else value.bit_length()  # An argument may be a width.
    elif isinstance(value, str):
        amount = len(value)
    else:
        amount = 0 if is_argument or not isinstance(value, Sized) else len(value) * _OPERATION
    context[_METER]._pay(amount)
    return value


class _Metering(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through_meter(node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through_meter(each) for each in node.nodes]
        elif isinstance(node, nodes.Assign):
            node.node = _through_meter(node.node)
        elif isinstance(node, nodes.Call | nodes.Filter):
            node.args = [_through_meter(each, is_argument=True) for each in node.args]
            for keyword in node.kwargs:
                keyword.value = _through_meter(keyword.value, is_argument=True)
        return node


def _through_meter(value: nodes.Node, *, is_argument: bool = False) -> nodes.Expr:
    return nodes.Filter(value, "paid", [nodes.Const(is_argument)], [], None, None, lineno=1)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        context[_METER]._pay(0)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """These can make a huge value out of small ones, so they are paid for beforehand."""
        for value, times in ((left, right), (right, left)):
            if isinstance(times, int) and isinstance(value, Sized):
                context[_METER]._pay(len(value) * max(times, 0))
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * (abs(right) if operator == "**" else 1)
            context[_METER]._pay(bits * bits)
        return super().call_binop(context, operator, left, right)


class _GenerationTag(Extension):
    """Marks the assistant's words for training, and so means nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message!s:.500}")


def _now(form: str) -> str:
    return datetime.now().strftime(form)
