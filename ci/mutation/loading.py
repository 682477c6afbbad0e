"""Replaces kvpool's code in this process's memory."""

import ast
import sys
from collections.abc import Mapping
from pathlib import Path

import kvpool

_PACKAGE = Path(kvpool.__file__).parent
# sys.modules is in the order in which imports ended, so each comes after those that it needs.
MODULES = {
    str(Path(str(module.__file__)).relative_to(_PACKAGE)): module
    for name, module in sys.modules.items()
    if name.partition(".")[0] == "kvpool"
}
SOURCES = {file: (_PACKAGE / file).read_text() for file in MODULES}
_CODES = {file: compile(source, _PACKAGE / file, "exec") for file, source in SOURCES.items()}


def load(replacements: Mapping[str, str | ast.Module]) -> None:
    """Run the modules again, since swapping function bodies would miss constants and defaults."""
    is_outdated = False
    for file, module in MODULES.items():
        if file in replacements:
            is_outdated = True
            exec(compile(replacements[file], _PACKAGE / file, "exec"), vars(module))
        elif is_outdated:
            exec(_CODES[file], vars(module))
