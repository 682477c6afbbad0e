"""How an exported test starts SGLang's scheduler or its cache."""

from kvcheck.errors import CheckError
from kvcheck.lockstep.regression import TestPart, arguments, template
from kvcheck.model.configuration import Setup, literal
from kvcheck.targets.sglang.cache import catalog
from kvcheck.targets.sglang.scheduler import settings
from kvoracle import Variant


def start_engine(setup: Setup) -> TestPart:
    geometry, options = setup.geometry, setup.all_options
    if geometry.variant is Variant.PURE_SWA or options.get("cache") == catalog.RADIX:
        raise CheckError("only traces of the unified cache, with a full pool, export")
    variables = {
        f"SGLANG_{names[0]}": options[name]
        for name, names in settings.VARIABLES.items()
        if name in options
    }
    variables["SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"] = options.get("core", catalog.PYTHON)
    size, size_swa = setup.slot_counts
    given: dict[str, object] = {"size": size, "size_swa": size_swa, "window": geometry.window}
    given |= {"context": geometry.row_length, "page_size": geometry.page_size}
    given["disable_radix_cache"] = options.get("cache") == catalog.CHUNK
    given["max_running_requests"] = geometry.row_count
    if setup.layer == "cache":
        variables["SGLANG_SWA_EVICTION_INTERVAL"] = "1"
        given |= {"is_eagle": True} if geometry.bigram else {}
        harness, name = template(f"{__package__}.cache", "tree"), "Tree"
    else:
        given |= {"disable_overlap_schedule": not geometry.overlap}
        given |= {"enable_priority_scheduling": True} if geometry.priority else {}
        given |= {name: literal(text) for name, text in settings.arguments_in(options).items()}
        harness, name = template(f"{__package__}.scheduler", "server"), "Server"
    return TestPart(
        harness, [f"variables = {variables!r}", f"engine = {name}(variables, {arguments(**given)})"]
    )
