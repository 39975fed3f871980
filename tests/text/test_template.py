from datetime import datetime

import pytest

from calrt_async import InputError, ModelError
from calrt_async.text import template
from calrt_async.text.template import ChatTemplate

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]


def render(source):
    return ChatTemplate(source, {"bos_token": "<s>"}).render(MESSAGES)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ bos_token }}{{ eos_token }}{{ add_generation_prompt }}{{ tools }}", "<s>TrueNone"),
        ("  {% for m in messages %}\n{{ m.role }}\n  {% endfor %}\n", "user\nassistant\n"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é>"}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% for m in messages %}{{ m.role }}{% break %}{% endfor %}", "user"),
        ("{% for m in messages if m.role != 'user' %}{{ loop.length }}{% endfor %}", "1"),
        ("{% generation %}{{ messages[1].content }}{% endgeneration %}", "b"),
        ("{% set n = namespace(x='a') %}{% set n.x = n.x ~ 2 * 3 %}{{ n.x * 2 }}", "a6a6"),
        ("{% macro f(x) %}{{ x.split('é')[-1] }}{% endmacro %}{{ f(messages[0].content) }}", ">"),
        ("{% set x %}a{% endset %}{% filter upper %}{{ x }}{% endfilter %}", "A"),
    ],
)
def test_the_dialect_of_transformers(source, expected):
    assert render(source) == expected


def test_the_date():
    before, year, after = datetime.now(), render("{{ strftime_now('%Y') }}"), datetime.now()
    assert before.year <= int(year) <= after.year


def test_a_refusal_is_the_callers_fault():
    with pytest.raises(InputError, match="roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% if %}", "malformed"),
        ("{{ x | unheard_of }}", "malformed"),
        ("{{ " + "(" * 5000 + " }}", "malformed"),
        ("{{ messages[5].role }}", "no element"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 10**7 }}", "too much"),
        ("{{ 9 ** 99999 }}", "too much"),
        ("{{ 'a' | center(10000000) }}", "too much"),
        ("{% for a in range(999) %}{% for b in range(999) %}{% endfor %}{% endfor %}", "too much"),
        (
            "{% set n = namespace(x='a') %}"
            "{% for _ in range(24) %}{% set n.x = n.x ~ n.x %}{% endfor %}",
            "too much",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_or_runaway_template_is_the_models_fault(source, cause, monkeypatch):
    monkeypatch.setattr(template, "ALLOWANCE", 1 << 21)
    with pytest.raises(ModelError, match=cause):
        render(source)
