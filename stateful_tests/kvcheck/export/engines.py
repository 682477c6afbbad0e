"""How a script imports and constructs each engine's allocator, as `pool`."""

import keyword
import re
from typing import NamedTuple

from kvcheck import protocol
from kvcheck.configuration import Setup
from kvcheck.errors import CheckError
from kvcheck.targets.factory import resolve
from kvoracle import Variant

_FACTORY = re.compile(r"([^\W\d][\w.]*):([^\W\d][\w.]*)")
_DEVICE = 'DEVICE = "cuda" if torch.cuda.is_available() else "cpu"'
_SGLANG_FREE_PAGES = """\
def free_pages(one_pool):
    lists = [getattr(one_pool, name, None) for name in ("free_pages", "release_pages")]
    lists += getattr(one_pool, "staged_pages", [])
    return sorted(page for part in lists if part is not None for page in part.tolist())"""
_LISTED_FREE_PAGES = """\
def free_pages(one_pool):
    return sorted(one_pool.list_free_pages())"""
_EITHER_FREE_PAGES = _SGLANG_FREE_PAGES.replace(
    "\n",
    '\n    if hasattr(one_pool, "list_free_pages"):'
    "\n        return sorted(map(int, one_pool.list_free_pages()))\n",
    1,
)
_NO_BUFFERS = '''\
class NoBuffers(SWAKVPool):
    """An allocator holds the K and V storage, and does not read it."""

    full_kv_pool = swa_kv_pool = None

    def __init__(self):
        pass'''


class Engine(NamedTuple):
    name: str
    imports: str
    helpers: dict[str, str]
    construction: str


def choose(target: str | None, setup: Setup) -> Engine:
    """A trace cannot name code, but its options tell the engines that kvcheck knows apart."""
    options = dict(setup.options)
    if target is None:
        if "need_sort" not in options and "contracts" not in options:
            raise CheckError("the trace does not tell whose it is: give a TARGET after it")
        target = "sglang" if "need_sort" in options else "builtin"
    if (target := target.strip()) == "builtin":
        return _kvpool(setup)
    if named := _FACTORY.fullmatch(target):
        if all(p.isidentifier() and not keyword.iskeyword(p) for p in re.split("[.:]", target)):
            if _is_an_adapter(target):
                raise CheckError(
                    f"{target} is an adapter, whose findings do not export: "
                    "the report shows its calls beside each step"
                )
            return _factory(named[1], named[2], setup)
    elif "sglang" in target.lower():  # One script serves every release.
        return _sglang(setup)
    raise CheckError(
        f"cannot export for {target!r}: a script calls SGLang's method names, "
        "so name sglang, builtin or package.module:factory"
    )


def _is_an_adapter(target: str) -> bool:
    try:
        return isinstance(resolve(target), protocol.Engine)
    except CheckError:  # The script may be for another machine.
        return False


def _sglang(setup: Setup) -> Engine:
    geometry, package = setup.geometry, "sglang.srt.mem_cache"
    need_sort = dict(setup.options).get("need_sort") == "true"
    size, size_swa = _sizes(setup)
    storage, helpers = "NoBuffers()", {"free_pages": _SGLANG_FREE_PAGES, "NoBuffers": _NO_BUFFERS}
    imports = f"from {package}.swa_memory_pool import SWAKVPool\n\n"
    if geometry.variant is Variant.SINGLE:
        name = f"{'Paged' * (geometry.page_size > 1)}TokenToKVPoolAllocator"
        imports, storage = f"from {package}.allocator import {name}", "None"
        sizes = f"size={size}, page_size=PAGE" if geometry.page_size > 1 else f"size={size}"
    elif geometry.variant is Variant.PURE_SWA:
        name, sizes = "PureSWATokenToKVPoolAllocator", f"size_swa={size}, page_size=PAGE"
        imports = f"from {package}.allocator.swa import {name}\n{imports.strip()}"
    else:
        name, sizes = (
            "SWATokenToKVPoolAllocator",
            f"size={size}, size_swa={size_swa}, page_size=PAGE",
        )
        imports += f"try:\n    from {package}.allocator.swa import {name}\n"
        imports += f"except ImportError:\n    from {package}.swa_memory_pool import {name}"
    return Engine(
        "SGLang's allocator",
        f"import os\n\nimport torch\n\n{_constants(setup)}\n"
        f'if DEVICE == "cpu":\n    os.environ["TRITON_INTERPRET"] = "1"\n\n{imports}',
        helpers,
        f"pool = {name}(\n    {sizes},\n    dtype=torch.float16, device=DEVICE, "
        f"kvcache={storage}, need_sort={need_sort},\n)",
    )


def _kvpool(setup: Setup) -> Engine:
    size, size_swa = _sizes(setup)
    call = {
        Variant.HYBRID: f"HybridAllocator({size}, {size_swa}, PAGE, device=DEVICE)",
        Variant.SINGLE: f"PoolAllocator({size}, PAGE, device=DEVICE)",
        Variant.PURE_SWA: f"PureSWAAllocator({size}, device=DEVICE)",
    }[setup.geometry.variant]
    imports = f"import kvpool\nimport torch\n\n{_constants(setup)}"
    return Engine("kvpool", imports, {"free_pages": _LISTED_FREE_PAGES}, f"pool = kvpool.{call}")


def _factory(module: str, function: str, setup: Setup) -> Engine:
    size, size_swa = _sizes(setup)
    options = f", **{dict(setup.options)!a}" if setup.options else ""
    return Engine(
        f"{module}.{function}",
        f"import {module} as engine\nimport torch\n\n{_constants(setup)}",
        {"free_pages": _EITHER_FREE_PAGES},
        f'pool = engine.{function}(\n    variant="{setup.geometry.variant}", size={size}, '
        f"size_swa={size_swa}, page_size=PAGE, device=DEVICE{options}\n)",
    )


def _sizes(setup: Setup) -> tuple[int, int]:
    geometry = setup.geometry
    swa_pages = geometry.pages if geometry.variant is Variant.PURE_SWA else geometry.swa_pages
    return geometry.pages * geometry.page_size, swa_pages * geometry.page_size


def _constants(setup: Setup) -> str:
    return f"PAGE = {setup.geometry.page_size}\n{_DEVICE}"
