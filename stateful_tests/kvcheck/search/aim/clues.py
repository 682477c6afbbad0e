"""The text that tells when a statement runs: its conditions, its callers, and their comments."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from kvcheck.search.change.statements import blocks_of

_FADING = (1.0, 0.8, 0.6)  # The weight of a clue, by the calls and assignments that lead to it.
_MOST_SITES = 4  # A name that is set or called in more places tells nothing.

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Place = tuple[ast.stmt, ...]  # A statement, after those that hold it.


class Clues(dict[str, float]):
    """Texts as lower-case words, each with a weight of up to 1."""

    def weight_of(self, pattern: str) -> float:
        """Of the nearest text that has a word which begins so."""
        wanted = re.compile(rf"\b(?:{pattern})")
        return max((weight for text, weight in self.items() if wanted.search(text)), default=0.0)


class SourceFile:
    def __init__(self, path: Path) -> None:
        self._path, source = path, path.read_bytes()
        self.body = ast.parse(source).body
        self._lines = [line.decode(errors="replace") for line in source.splitlines()]
        self._places: dict[int, _Place] = {}
        self._calls, self._sources = (defaultdict[str, list[_Place]](list) for _ in range(2))
        for place in _places(self.body, ()):
            self._index(place)

    def clues_to(self, line: int) -> Clues:
        clues = Clues({_words(f"{self._path.parent.name} {self._path.stem}"): _FADING[0]})
        places, seen = [self._places[line]], {line}
        for weight in _FADING:
            for place in places:
                clues.setdefault(_words(" ".join(self._text_of(place))), weight)
            further = {p[-1].lineno: p for place in places for p in self._leading_to(place)}
            places = [place for number, place in further.items() if number not in seen]
            seen.update(further)
        return clues

    def _index(self, place: _Place) -> None:
        self._places.setdefault((node := place[-1]).lineno, place)
        for each in _own_nodes(node):
            if isinstance(each, ast.Call):
                self._calls[_name_of(each.func)].append(place)
            elif isinstance(getattr(each, "ctx", None), ast.Store):
                self._sources[_name_of(each)].append(place)
        if isinstance(node, ast.Return) and (function := _function_of(place)):
            self._sources[function.name].append(place)

    def _text_of(self, place: _Place) -> Iterator[str]:
        """The first lines of all that hold it, with the comments above each."""
        for node in place:
            blocks = list(blocks_of(node))
            start, stop = node.lineno - 1, blocks[0][0].lineno - 1 if blocks else node.end_lineno
            if isinstance(node, _Function | ast.ClassDef):
                yield node.name
                continue
            while start and self._lines[start - 1].lstrip().startswith("#"):
                start -= 1
            yield from self._lines[start:stop]

    def _leading_to(self, place: _Place) -> Iterator[_Place]:
        """The callers of its function, and what gives its conditions their values."""
        function = _function_of(place)
        groups = [self._calls[function.name]] if function else []
        parts = [node.test for node in place[:-1] if isinstance(node, ast.If | ast.While)]
        parts += [place[-1].value] if isinstance(place[-1], ast.Assign) else []
        for each in (each for part in parts for each in ast.walk(part)):
            sites = self._sources[_name_of(each)]
            is_local = isinstance(each, ast.Name)
            groups.append([s for s in sites if not is_local or _function_of(s) is function])
        yield from (site for sites in groups if len(sites) <= _MOST_SITES for site in sites)


def _places(block: list[ast.stmt], outer: _Place) -> Iterator[_Place]:
    for node in block:
        yield (place := (*outer, node))
        for inner in blocks_of(node):
            yield from _places(inner, place)


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Those of a statement, without the statements inside it."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield child
            yield from _own_nodes(child)


def _function_of(place: _Place) -> _Function | None:
    return next((node for node in reversed(place) if isinstance(node, _Function)), None)


def _name_of(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _words(text: str) -> str:
    return " ".join(re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)).lower()
