"""Reading a target's description, a string or a dict, into options."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import TargetError
from .tvm import IGNORED_OPTIONS, OPTION_SYNONYMS


def read_options(description: object) -> dict[str, Any]:
    """The options of a text or a dict, under their normalized names. Those that are null are left out."""
    if isinstance(description, str):
        pairs = _read_words(description)
    elif isinstance(description, Mapping):
        pairs = list(description.items())
    else:
        raise TargetError(f"a target is a string, a dict or a Target, not {description!r}.")
    options: dict[str, Any] = {}
    for key, value in pairs:
        name = OPTION_SYNONYMS.get(normalize(key), normalize(key))
        if name == "mattr":
            options[name] = options.get(name, []) + feature_list(value or ())
        elif name in options:
            raise TargetError(f"the target {description!r} gives -{name} twice.")
        elif value is not None:
            options[name] = value
    return options


def _read_words(text: str) -> list[tuple[str, Any]]:
    """Read "kind -name=value -name value ...", or a JSON object."""
    # Text from a file may start with a byte order mark, and text from a web page has other kinds of space.
    cleaned = " ".join(text.removeprefix("\ufeff").split())
    try:
        if cleaned.startswith("{"):
            return list(json.loads(cleaned).items())
        kind, *rest = shlex.split(re.sub(r" ?, (?=\+)", ",", cleaned)) or [""]
    except (ValueError, RecursionError) as error:
        raise TargetError(f"cannot read the target {text[:200]!r}: {error}") from None
    if not kind:
        raise TargetError("the target is empty. Use 'native' for this machine.")
    pairs = [("kind", kind)]
    while rest:
        word = rest.pop(0)
        name, equals, value = word.lstrip("-").partition("=")
        is_flag = normalize(name) in IGNORED_OPTIONS and (not rest or rest[0].startswith("-"))
        if not (equals or is_flag) and rest:
            value = rest.pop(0)
        if not (word.startswith("-") and (equals or is_flag or value)):
            raise TargetError(f"cannot read {word!r} in the target {text!r}: write options as -name=value.")
        pairs.append((name, value))
    return pairs


def normalize(name: object) -> str:
    return str(name).strip().lower().replace("_", "-")


def feature_list(features: object) -> list[str]:
    """The words of a list, or of a text that separates them with commas."""
    words = (
        features
        if isinstance(features, Iterable) and not isinstance(features, str)
        else str(features).split(",")
    )
    return [cleaned for word in words if (cleaned := str(word).strip().lower())]
