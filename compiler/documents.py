"""The envelope of the JSON that users store: a format name, a version and limits."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..runtime.errors import ArgumentError
from . import limits


def write_document(kind: str, version: int, content: dict[str, Any]) -> str:
    return json.dumps({"format": kind, "version": version, **content}, separators=(",", ":"))


@contextmanager
def read_document(text: str | bytes, kind: str, newest: int) -> Iterator[dict[str, Any]]:
    """Yield the content. An error while the block parses it is reported as a damaged document."""
    if not isinstance(text, str | bytes | bytearray):
        raise ArgumentError(
            f"a {kind} is loaded from JSON text, but got {text!r:.80}. For a file, pass path.read_bytes()."
        )
    try:
        if len(text) > limits.JSON_BYTES:
            raise ArgumentError(f"this {kind} is past the limit of {limits.JSON_BYTES >> 20} MiB.")
        # Given bytes, json skips the byte order mark that some editors write.
        content = json.loads(text.encode() if isinstance(text, str) else text)
        if not isinstance(content, dict) or content.get("format") != kind:
            raise ArgumentError(f"this JSON is not a {kind}.")
        if not 1 <= content["version"] <= newest:
            raise ArgumentError(
                f"this {kind} has version {content['version']}, and this release reads up to {newest}. "
                "Upgrade kernelfarm."
            )
        yield content
    except json.JSONDecodeError as error:
        if not error.doc.lstrip().startswith(("{", "[")):
            raise ArgumentError(f"{text!r:.80} is not JSON. For a file, pass its contents.") from None
        raise ArgumentError(f"this {kind} is damaged ({error}).") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ArgumentError(f"this {kind} is damaged ({_plain_cause(error):.300}).") from None


def _plain_cause(error: Exception) -> str:
    match error:
        case KeyError():
            return f"the field {error} is missing"
        case IndexError():
            return "it refers to an entry that it does not have"
        case RecursionError():
            return "it is nested too deeply"
        case TypeError() | AttributeError():
            return f"a value is of the wrong kind: {error}"
    return str(error)
