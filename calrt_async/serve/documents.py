"""JSON for either protocol: parsing a request within limits, and putting an answer together."""

from collections.abc import Mapping
from typing import Any

import pydantic
import pydantic_core

from calrt_async.errors import InputError

MAX_JSON_STRUCTURES = 2_000_000
"""Arrays, objects and members. Parsed, each can take thirty times the memory of its text."""
LONGEST_JSON_NUMBER = len("-1.2345678901234567e-308,")


def read_json(body: bytes, length: int | None = None, advice: str = "") -> Any:
    """Parse the first `length` bytes. `advice` is for a client that sends too many structures."""
    if sum(body.count(mark, 0, length) for mark in b"[{:") > MAX_JSON_STRUCTURES:
        raise InputError(
            f"the JSON has more than {MAX_JSON_STRUCTURES:,} arrays, objects and members{advice}"
        )
    try:
        return pydantic_core.from_json(str(memoryview(body)[:length], "utf-8-sig"))
    except ValueError as error:
        raise InputError(f"the request is not valid JSON: {error}") from None


def first_fault(error: pydantic.ValidationError) -> tuple[tuple[int | str, ...], str]:
    """The way to the first field at fault, and what is wrong with it."""
    first = error.errors(include_input=False)[0]
    if first["type"] == "model_type":
        return first["loc"], "Input should be an object"
    return first["loc"], first["msg"].removeprefix("Value error, ")


def json_object(fields: Mapping[str, Any], last_key: bytes, last_value: bytes) -> bytes:
    """`fields` as JSON, with one more member whose value is JSON already."""
    return b'%b,"%b":%b}' % (pydantic_core.to_json(fields)[:-1], last_key, last_value)
