"""A command as one line of text, such as `free_swa a[0:1] indices=view`.

Both directions follow from the command's fields: those without a default are written in order,
and the others as `name=value` where they differ from it.
"""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, Field, fields
from enum import StrEnum
from typing import Any, get_args, get_origin

from kvoracle.cache.commands import NextToken, Tokens
from kvoracle.commands import Command, Growth, Span

_NAME = r"([a-z_][a-z0-9_.]*)"
_NUMBER = r"([0-9]{1,9})"
_FORMS: dict[type, tuple[re.Pattern[str], str]] = {
    int: (re.compile(_NUMBER), "a whole number"),
    str: (re.compile(_NAME), "a name such as a"),
    Span: (re.compile(rf"{_NAME}\[{_NUMBER}:{_NUMBER}\]"), "positions such as a[0:4]"),
    Growth: (re.compile(rf"{_NAME}\+{_NUMBER}"), "a growth such as a+4"),
    Tokens: (re.compile(rf"{_NUMBER}\*{_NUMBER}"), "a token and its count such as 0*8"),
    NextToken: (re.compile(rf"{_NAME}:{_NUMBER}"), "a request and its next token such as a:0"),
}
_SPACE_INSIDE_A_WORD = re.compile(r" ?([+*:=\[]) ?| (\])")


def format_command(command: Command) -> str:
    words = [command.verb]
    for field in fields(command):
        value = getattr(command, field.name)
        if field.default is MISSING:
            words += map(_format_value, value if _is_repeated(field) else [value])
        elif value != field.default:
            words.append(f"{field.name}={_format_value(value)}")
    return " ".join(words)


def split_words(line: str) -> list[str]:
    spaced = " ".join(line.lower().split())
    return _SPACE_INSIDE_A_WORD.sub(lambda match: match[1] or match[2], spaced).split()


def parse_command(words: list[str], kinds: Mapping[str, type[Command]]) -> Command:
    """Raises ValueError with the cause."""
    verb, *rest = words
    if verb not in kinds:
        raise ValueError(f"unknown command {verb!r}{suggestion(verb, kinds)}")
    positional = [word for word in rest if "=" not in word]
    keywords = [word.partition("=") for word in rest if "=" in word]
    optional = {field.name: field for field in fields(kinds[verb]) if field.default is not MISSING}
    values: dict[str, Any] = {}
    for field in fields(kinds[verb]):
        if field.name in optional:
            continue
        if _is_repeated(field):
            values[field.name] = tuple(parse_value(w, get_args(field.type)[0]) for w in positional)
            positional = []
        elif positional:
            values[field.name] = parse_value(positional.pop(0), field.type)
        else:
            raise ValueError(f"{verb} lacks its {field.name}")
    if positional:
        raise ValueError(f"{verb} takes no argument {positional[0]!r}")
    for name, _, text in keywords:
        if name not in optional:
            raise ValueError(f"{verb} has no option {name!r}{suggestion(name, optional)}")
        if name in values:
            raise ValueError(f"{name} is given twice")
        values[name] = parse_value(text, optional[name].type)
    return kinds[verb](**values)


def parse_value(text: str, kind: Any) -> Any:
    if issubclass(kind, StrEnum):
        if text not in list(kind):
            raise ValueError(f"expected one of {', '.join(kind)}, not {text!r}")
        return kind(text)
    pattern, description = _FORMS[kind]
    match = pattern.fullmatch(text)
    if match is None:
        raise ValueError(f"expected {description}, not {text!r}")
    return kind(*(int(part) if part.isdigit() else part for part in match.groups()))


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" (did you mean {close[0]}?)" if close else ""


def _format_value(value: object) -> str:
    if isinstance(value, Span):
        return f"{value.run}[{value.start}:{value.stop}]"
    if isinstance(value, Growth):
        return f"{value.run}+{value.tokens}"
    if isinstance(value, Tokens):
        return f"{value.token}*{value.times}"
    if isinstance(value, NextToken):
        return f"{value.request}:{value.token}"
    return str(value)


def _is_repeated(field: Field[Any]) -> bool:
    return get_origin(field.type) is tuple
