"""Imports an unmodified SGLang release without its dependencies, its server or a GPU.

The release's own import statements go through `Release._import`, and nobody else's do, so torch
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
from types import CodeType, ModuleType
from typing import Any
from unittest.mock import patch

import torch

from kvcheck.errors import CheckError
from kvcheck.files import cache_directory
from kvcheck.sync.observer import suspended
from kvcheck.targets.sglang import third_party
from kvcheck.targets.sglang.placeholders import Placeholder, one_line
from kvcheck.targets.sglang.source import Source

# Model and serving code, which runs only when something in it is really used.
DEFERRED = (
    "sglang.lang",
    "sglang.srt.compilation",
    "sglang.srt.configs",
    "sglang.srt.connector",
    "sglang.srt.constrained",
    "sglang.srt.entrypoints",
    "sglang.srt.eplb",
    "sglang.srt.function_call",
    "sglang.srt.layers",
    "sglang.srt.lora",
    "sglang.srt.managers.io_struct",
    "sglang.srt.model_loader",
    "sglang.srt.models",
    "sglang.srt.multimodal",
    "sglang.srt.parser",
    "sglang.srt.utils.hf_transformers",
    "sglang.srt.utils.hf_transformers_patches",
    "sglang.srt.utils.hf_transformers_utils",
)
# Among those, the ones whose members are stored or passed on, where a placeholder will not do.
NEVER_DEFERRED = (
    "sglang.srt.configs.unlimited_ocr_v2",
    "sglang.srt.multimodal.cache.prefix_identity",
)

_release: "Release | None" = None


class ImportFailure(CheckError, ImportError):
    """An import error to SGLang's own guards, and a CheckError if none of them catches it."""


def load(source: Source) -> "Release":
    """Make `source` this process's `sglang`. Its modules are imported on demand."""
    global _release
    if _release is None:
        if "sglang" in sys.modules:
            raise CheckError("sglang is already imported in this process, so it cannot be loaded")
        _release = Release(source)
        sys.meta_path.insert(0, _release)
    elif _release.source != source:
        raise CheckError(
            f"cannot load SGLang from {source.package}: "
            f"this process has already loaded {_release.source.package}"
        )
    return _release


class Release:
    """A loaded SGLang, and the import system's finder for its modules. Made by `load`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._stubbed_packages: set[str] = set()
        self._deferred_modules: dict[str, _ModuleLoader] = {}
        self._builtins = {**vars(builtins), "__import__": self._import}

    def module(self, name: str) -> ModuleType:
        """The real module of that name below `sglang`, such as "srt.mem_cache.allocator"."""
        try:
            module = importlib.import_module(f"sglang.{name}")
        except ModuleNotFoundError as error:
            if isinstance(error, CheckError):
                raise
            raise CheckError(f"SGLang {self.source.version} has no module {name}") from error
        return self._complete(module)

    def has_module(self, name: str) -> bool:
        path = self.source.package.joinpath(*name.split("."))
        return path.is_dir() or path.with_suffix(".py").is_file()

    def stubs(self) -> list[str]:
        """The parts of SGLang that were imported but not run, then the stubbed packages."""
        deferred = {_deferred_part(name) for name in self._deferred_modules}
        return sorted(filter(None, deferred)) + sorted(self._stubbed_packages)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name == "sglang":
            spec = importlib.util.spec_from_file_location(name, self.source.package / "__init__.py")
        elif name.startswith("sglang."):
            spec = importlib.machinery.PathFinder.find_spec(name, path)
        else:
            return None
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _ModuleLoader(name, spec.loader.path, self)
        return spec

    def _start(self, module: ModuleType, loader: "_ModuleLoader") -> None:
        name = module.__name__
        vars(module)["__builtins__"] = self._builtins
        if name == "sglang" or (_deferred_part(name) and name not in NEVER_DEFERRED):
            self._deferred_modules[name] = loader
            vars(module)["__getattr__"] = lambda member: self._deferred_member(module, member)
        else:
            self._run(module, loader)

    def _deferred_member(self, module: ModuleType, member: str) -> Any:
        if member == "__all__":  # A star import needs the real names.
            return getattr(self._complete(module), member)
        name = f"{module.__name__}.{member}"
        # After an AttributeError, `from package import member` looks for a submodule.
        if member.startswith("__") or self.has_module(name.removeprefix("sglang.")):
            raise AttributeError(member)
        return Placeholder(name, lambda: getattr(self._complete(module), member))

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
        is_outermost = not Placeholder.import_depth
        try:
            with _importing():
                exec(loader.get_code(module.__name__) or "", vars(module))
                if module.__name__ == "sglang.srt.platforms":
                    _choose_cuda_platform(module)
        except (Exception, SystemExit) as error:
            if not is_outermost:  # SGLang may have a guard for this very exception.
                raise
            raise ImportFailure(
                f"cannot import {module.__name__} of SGLang {self.source.version}: "
                f"{one_line(error)}"
            ) from error

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        package = "sglang" if level else name.partition(".")[0]
        if package == "sglang":
            module = builtins.__import__(name, globals, locals, fromlist or (), level)
            return self._complete(module) if fromlist and not Placeholder.import_depth else module
        if package not in sys.stdlib_module_names and not third_party.is_essential(package):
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


def _deferred_part(name: str) -> str | None:
    return next((part for part in DEFERRED if f"{name}.".startswith(f"{part}.")), None)


def _choose_cuda_platform(platforms: ModuleType) -> None:
    """Choose before any module asks, since each keeps the answer. CPU branches have other waits."""
    if hasattr(platforms, "CudaSRTPlatform") and not os.environ.get("SGLANG_PLATFORM"):
        vars(platforms)["_current_platform"] = platforms.CudaSRTPlatform()


@contextmanager
def _importing() -> Iterator[None]:
    with ExitStack() as stack:
        if not Placeholder.import_depth:
            stack.enter_context(_shielded_process())
        stack.enter_context(patch.object(Placeholder, "import_depth", Placeholder.import_depth + 1))
        yield


@contextmanager
def _shielded_process() -> Iterator[None]:
    """Keep what SGLang does at import away from the GPU, the sync watch and the environment."""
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
        try:
            yield
        finally:
            # SGLang's own variables stay: it translates their old spellings at import.
            for name in {*before, *os.environ}:
                if name.startswith("SGLANG_") or before.get(name) == os.environ.get(name):
                    continue
                if name in before:
                    os.environ[name] = before[name]
                else:
                    del os.environ[name]


def _uncompiled(function: Any = None, *flags: Any, **options: Any) -> Any:
    return _uncompiled if function is None else function
