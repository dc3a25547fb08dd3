"""The JSON encoding of the public dataclasses, for job queues and orchestrators."""

import json
from collections.abc import Callable
from dataclasses import fields
from datetime import datetime
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..wire.models import WireModel

_get_type_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def encode_json(value: object) -> str:
    # Uses the `json` module because `data` may contain an unpaired surrogate, or be nested deeper
    # than pydantic allows. An unpaired surrogate has no UTF-8 encoding, so it is escaped.
    text = json.dumps(value, default=_to_json_value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()


def decode_json[T](type_: type[T], text: str | bytes) -> T:
    """Parse `text` as `type_`. A `ValueError` names the invalid field but omits its value."""
    type_name = type_.__name__
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"{type_name}.from_json takes str or bytes, not {type(text).__name__}")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{type_name}.from_json received invalid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(
            f"{type_name}.from_json requires a JSON object, as {type_name}.to_json returns"
        )
    try:
        value: T = _get_type_adapter(type_).validate_python(document)
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        location = ".".join(map(str, first_error["loc"]))
        raise ValueError(
            f"{type_name}.from_json cannot parse {location}: {first_error['msg']}"
        ) from None
    return value


def _to_json_value(value: Any) -> object:
    if isinstance(value, WireModel):
        return value.to_dict()
    if isinstance(value, datetime):
        return value.isoformat()
    members = {member.name: getattr(value, member.name) for member in fields(value)}
    # Derived values are included for consumers that do not use this library.
    names = (name for name in ("text", "error_message", "kind") if hasattr(value, name))
    return members | {name: getattr(value, name) for name in names}
