"""The import hook: runs an unmodified engine without its dependencies, its server or a GPU.

The engine's own import statements go through `Release._import`, and nobody else's do, so torch
and the rest of the process never see a stub.
"""

import builtins
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, ModuleType
from typing import Any, NoReturn
from unittest.mock import patch

import torch

from kvcheck.errors import CheckError, one_line
from kvcheck.model.files import cache_directory
from kvcheck.sync.observer import suspended
from kvcheck.targets.loading import third_party
from kvcheck.targets.loading.placeholders import Placeholder
from kvcheck.targets.loading.project import Project
from kvcheck.targets.loading.source import Source, locate, root_of, torch_pin

_loaded: dict[Project, "Release"] = {}


class ImportFailure(CheckError, ImportError):
    """An import error to the engine's own guards, and a CheckError if none of them catches it."""


def load_release(project: Project, spec: str) -> "Release":
    """Make that release or checkout this process's package. Its modules are imported on demand."""
    source = locate(project, spec)
    if project not in _loaded:
        if project.name in sys.modules:
            raise CheckError(f"{project.name} is already imported here, so it cannot be loaded")
        _loaded[project] = Release(project, source)
        sys.meta_path.insert(0, _loaded[project])
    elif _loaded[project].source != source:
        raise CheckError(
            f"cannot load {project.title} from {source.package}: "
            f"this process has already loaded {_loaded[project].source.package}"
        )
    return _loaded[project]


def has_run(project: Project, module: str) -> bool:
    """Whether that is one of the loaded engine's modules, and its code has not been put off."""
    # By name, since a project that has been sent to another process is another object.
    release = next((each for key, each in _loaded.items() if key.name == project.name), None)
    is_its_own = module.partition(".")[0] == project.name and module in sys.modules
    if release is None or not is_its_own:
        return False
    return module not in (*release._deferred_modules, *project.skip_init)


class Release:
    """A loaded engine, and the import system's finder for its modules."""

    def __init__(self, project: Project, source: Source) -> None:
        self.project = project
        self.source = source
        self.title = f"{project.title} {source.version}"
        self.root = root_of(source.package)
        self.torch_pin = torch_pin(project, source.package)
        self._stubbed_packages: set[str] = set()
        self._deferred_modules: dict[str, _ModuleLoader] = {}
        self._builtins = {**vars(builtins), "__import__": self._import}

    def module(self, name: str) -> Any:
        """The real module of that name below the package, such as "srt.mem_cache.allocator"."""
        try:
            module = importlib.import_module(f"{self.project.name}.{name}")
        except ModuleNotFoundError as error:
            if isinstance(error, CheckError):
                raise
            raise CheckError(f"{self.title} has no module {name}") from error
        return self._complete(module)

    def has_module(self, name: str) -> bool:
        path = self.source.package.joinpath(*name.split("."))
        return path.is_dir() or path.with_suffix(".py").is_file()

    def require(self, owner: Any, *names: str) -> None:
        """So that a renamed method is a clear error, and not a crash blamed on the engine."""
        for name in names:
            if not hasattr(owner, name):
                title = getattr(owner, "__name__", type(owner).__name__)
                raise CheckError(f"{self.title} has no {title}.{name}, which is needed")

    def stubs(self) -> list[str]:
        """The engine's own parts that have not run, and then the stubbed packages."""
        deferred = set(filter(None, map(self.project.deferred_part, self._deferred_modules)))
        return [*self.project.skip_init, *sorted(deferred), *sorted(self._stubbed_packages)]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name == self.project.name:
            spec = importlib.util.spec_from_file_location(name, self.source.package / "__init__.py")
        elif name.startswith(f"{self.project.name}."):
            spec = importlib.machinery.PathFinder.find_spec(name, path)
        else:
            return None
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _ModuleLoader(name, spec.loader.path, self)
        return spec

    def _start(self, module: ModuleType, loader: "_ModuleLoader") -> None:
        name = module.__name__
        vars(module)["__builtins__"] = self._builtins
        if name in self.project.skip_init or self.project.defers(name):
            vars(module)["__getattr__"] = partial(self._placeholder_for, module)
            if name not in self.project.skip_init:
                self._deferred_modules[name] = loader
        else:
            self._run(module, loader)

    def _placeholder_for(self, module: ModuleType, member: str) -> Any:
        name, skips_init = f"{module.__name__}.{member}", module.__name__ in self.project.skip_init
        if member == "__all__" and not skips_init:  # A star import needs the real names.
            return getattr(self._complete(module), member)
        # After an AttributeError, `from package import member` looks for a submodule.
        if member.startswith("__") or self.has_module(name.partition(".")[2]):
            raise AttributeError(member)
        if skips_init:
            return Placeholder(name, partial(self._refuse, name))
        return Placeholder(name, lambda: getattr(self._complete(module), member))

    def _refuse(self, name: str) -> NoReturn:
        raise CheckError(f"{self.project.title} tried to use {name}, which is stubbed")

    def _complete(self, module: ModuleType) -> ModuleType:
        """Run the module's code, if that was put off."""
        if loader := self._deferred_modules.pop(module.__name__, None):
            del vars(module)["__getattr__"]
            try:
                self._run(module, loader)
            except BaseException:
                self._start(module, loader)
                raise
        return module

    def _run(self, module: ModuleType, loader: "_ModuleLoader") -> None:
        name, is_outermost = module.__name__, not Placeholder.import_depth
        try:
            with _importing(self.project):
                exec(loader.get_code(name) or "", vars(module))
                if adjust := self.project.after_import.get(name):
                    adjust(module)
        except (Exception, SystemExit) as error:
            if not is_outermost:  # The engine may have a guard for this very exception.
                raise
            cause = one_line(error)
            raise ImportFailure(f"cannot import {name} of {self.title}: {cause}") from error

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        name = name if level else self.project.substitutes.get(name, name)
        package = self.project.name if level else name.partition(".")[0]
        if package == self.project.name:
            module = builtins.__import__(name, globals, locals, fromlist or (), level)
            return self._complete(module) if fromlist and not Placeholder.import_depth else module
        if not third_party.is_real(package, self.project):
            if not Placeholder.import_depth:
                third_party.import_real(name)
            elif third_party.is_unconditional(sys._getframe(1)):
                self._stubbed_packages.add(package)
                return third_party.stub(name if fromlist else package)
            else:
                raise third_party.unavailable(name)
        return builtins.__import__(name, globals, locals, fromlist or (), level)


class _ModuleLoader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, release: Release) -> None:
        super().__init__(name, path)
        self._release = release

    def exec_module(self, module: ModuleType) -> None:
        self._release._start(module, self)

    def get_code(self, fullname: str | None) -> CodeType | None:
        # Bytecode goes to our cache, so that a checkout is never written to.
        prefix = str(cache_directory().absolute() / "bytecode")
        with patch.multiple(sys, pycache_prefix=prefix, dont_write_bytecode=False):
            return super().get_code(self.name)


@contextmanager
def _importing(project: Project) -> Iterator[None]:
    with ExitStack() as stack:
        if not Placeholder.import_depth:
            stack.enter_context(_isolated_import(project))
        stack.enter_context(patch.object(Placeholder, "import_depth", Placeholder.import_depth + 1))
        yield


@contextmanager
def _isolated_import(project: Project) -> Iterator[None]:
    """Keep what an engine does at import away from the GPU, the sync watch and the environment."""
    with (
        suspended(),
        # Asking about a GPU starts CUDA, after which a forked worker cannot use it.
        patch.object(torch.cuda, "is_available", lambda: False),
        # The watch judges eager operations, and loading the compiler takes seconds.
        patch.object(torch, "compile", _uncompiled),
        patch.multiple(torch.compiler, disable=_uncompiled, assume_constant_result=_uncompiled),
        warnings.catch_warnings(action="ignore"),
    ):
        before = dict(os.environ)
        os.environ.update(project.environment)
        try:
            yield
        finally:
            # Undo changes, except to the engine's own variables, which it may rename at import.
            for name in {*before, *os.environ}:
                is_its_own = name.startswith(f"{project.name.upper()}_")
                if is_its_own or before.get(name) == os.environ.get(name):
                    continue
                if name in before:
                    os.environ[name] = before[name]
                else:
                    del os.environ[name]


def _uncompiled(function: Any = None, *flags: Any, **options: Any) -> Any:
    return _uncompiled if function is None else function
