"""Kernels trust their records, so the source must name every field that it fills."""

import ast
from pathlib import Path

import pytest

import calrt_async
from calrt_async.kernels import chain_records, records

RECORDS = {
    name for name, kind in (vars(records) | vars(chain_records)).items() if hasattr(kind, "_fields")
}


def last_name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def unnamed_fills(source):
    """The lines that fill a record without naming its fields, or hide it under another name."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call() if last_name(node.func) in RECORDS:
                if node.args or any(keyword.arg is None for keyword in node.keywords):
                    yield node.lineno
            case ast.Attribute(attr="_make") if last_name(node.value) in RECORDS:
                yield node.lineno
            case ast.alias(asname=str()) if node.name in RECORDS:
                yield node.lineno


def test_records_are_filled_by_keyword():
    sources = list(Path(calrt_async.__file__).parent.rglob("*.py"))
    assert Path(records.__file__) in sources
    found = [f"{path}:{line}" for path in sources for line in unnamed_fills(path.read_bytes())]
    assert not found


@pytest.mark.parametrize(
    "source",
    [
        "GemmRecord(tile, finish=finish)",
        "records.AttentionRecord(*fields)",
        "SweepRecord(**fields)",
        "SlideRecord._make(fields)",
        "from calrt_async.kernels.records import WinogradRecord as Winograd",
    ],
)
def test_unnamed_fields_are_noticed(source):
    assert list(unnamed_fills(source)) == [1]
