"""Whether the engine, as kvcheck loads it, could run any of the changed code at all."""

import ast
import sys
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

from kvcheck.search.change.files import Change
from kvcheck.targets.loading.release import has_run


def may_run(change: Change) -> bool:
    """Ask in a worker that has built an engine of each kind, and so has imported what they need."""
    if change.native or change.has_data:  # What is loaded may be built from that, or read it.
        return True
    changed = set(map(change.module_of, change.python))
    loaded = {n: m for n, m in list(sys.modules.items()) if has_run(change.project, n)}
    # An imported name from a module that is put off is enough to make that module run, later.
    return any(name in sys.modules for name in changed) or any(
        _imports_any(module, changed) for module in loaded.values()
    )


def _imports_any(module: ModuleType, names: set[str]) -> bool:
    """A function may import a module that nothing has needed yet."""
    source = Path(module.__file__).read_bytes() if module.__file__ else b""
    if not any(name.rpartition(".")[2].encode() in source for name in names):
        return False
    for node in ast.walk(ast.parse(source)):
        named = []
        if isinstance(node, ast.Import):
            named = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), module.__package__)
            named = [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            named = [node.value, node.value.rpartition(".")[0]]  # For `import_module`.
        if not names.isdisjoint(named):
            return True
    return False
