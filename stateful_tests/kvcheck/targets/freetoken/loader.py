"""Imports an unmodified FreeToken without its dependencies, its model code or its kernels.

Only FreeToken's own import statements see a stub, so the rest of the process never does.
"""

import builtins
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn
from unittest.mock import patch

from kvcheck.errors import CheckError

# Their `__init__` would import models and compile kernels. Their submodules are the real ones.
HOLLOW = ("freetoken.engine", "freetoken.kernel", "freetoken.models")
_REAL = {"freetoken", "numpy", "torch", *sys.stdlib_module_names}


class Release:
    """This process's FreeToken, and the import system's finder for its modules."""

    def __init__(self, package: Path, version: str) -> None:
        if "freetoken" in sys.modules:
            raise CheckError("this process has already imported a FreeToken, so it loads no other")
        self.package = package
        self.version = version
        self.stubbed: set[str] = set()
        self.builtins = {**vars(builtins), "__import__": self._import}
        sys.meta_path.insert(0, self)

    def module(self, name: str) -> Any:
        """The module of that name below `freetoken`, such as "scheduler.cache"."""
        if module := sys.modules.get(f"freetoken.{name}"):
            return module
        try:
            with patch.dict(os.environ, LOG_LEVEL="ERROR"):  # It logs each batch to stdout.
                return importlib.import_module(f"freetoken.{name}")
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
            raise CheckError(
                f"cannot import freetoken.{name} of FreeToken {self.version}: {cause}"
            ) from error

    def require(self, owner: Any, *names: str) -> None:
        """So that a renamed method is a clear error, and not a crash for which it is blamed."""
        for name in names:
            if not hasattr(owner, name):
                title = getattr(owner, "__name__", type(owner).__name__)
                raise CheckError(f"FreeToken {self.version} has no {title}.{name}, which is needed")

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name == "freetoken":
            spec = importlib.util.spec_from_file_location(name, self.package / "__init__.py")
        elif name.startswith("freetoken."):
            spec = importlib.machinery.PathFinder.find_spec(name, path)
        else:
            return None
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _ModuleLoader(name, spec.loader.path, self)
        return spec

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> Any:
        package = name.partition(".")[0]
        if level or package in _REAL:
            return builtins.__import__(name, globals, locals, fromlist, level)
        self.stubbed.add(package)  # Even if it is installed, so that every machine loads alike.
        return _Stub(name if fromlist else package)


class _ModuleLoader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, release: Release) -> None:
        super().__init__(name, path)
        self._release = release

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._release.builtins
        if module.__name__ in HOLLOW:
            vars(module)["__getattr__"] = self._hollow_member
        else:
            super().exec_module(module)

    def _hollow_member(self, member: str) -> "_Stub":
        # After an AttributeError, `from package import member` looks for a submodule.
        path = Path(self.path).with_name(member)
        if member.startswith("__") or path.is_dir() or path.with_suffix(".py").is_file():
            raise AttributeError(member)
        return _Stub(f"{self.name}.{member}")

    def set_data(self, *arguments: Any, **options: Any) -> None:
        """No bytecode is saved, so that a checkout is never written to."""


class _Stub:
    """May be named, imported from and derived from, but never decides anything."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, member: str) -> "_Stub":
        if member.startswith("__"):
            raise AttributeError(member)
        return _Stub(f"{self._name}.{member}")

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (type(self._name, (), {"__new__": staticmethod(self._refuse)}),)

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise CheckError(f"FreeToken tried to use {self._name}, which is stubbed")

    __call__ = __bool__ = _refuse
