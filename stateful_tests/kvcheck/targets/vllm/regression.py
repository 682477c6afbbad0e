"""How an exported test starts vLLM's engine core."""

from kvcheck.errors import CheckError
from kvcheck.lockstep.regression import TestPart, arguments, template
from kvcheck.model.configuration import Setup, literal
from kvcheck.targets.vllm import model, settings


def start_engine(setup: Setup) -> TestPart:
    if setup.layer != "scheduler":
        raise CheckError(f"kvcheck does not drive vLLM's {setup.layer} layer")
    geometry, options = setup.geometry, setup.all_options
    kinds = {
        "FULL": "FullAttention",
        "WINDOW": "SlidingWindow",
        "CHUNKED_LOCAL": "ChunkedLocalAttention",
    }
    layers = [
        (kinds[layer.kind.name], layer.reach, 8 if layer.is_narrow else 16)
        for layer in model.layers_of(geometry, options).values()
    ]
    given = {name: literal(options[name]) for name in settings.NAMES if name in options}
    given = {name: value for name, value in given.items() if name not in settings.OURS}
    given |= {"block_size": geometry.page_size, "async_scheduling": geometry.overlap}
    given["num_gpu_blocks_override"] = settings.block_count(geometry, options)
    given |= {"policy": "priority"} if geometry.priority else {}
    given |= (
        {"max_num_seqs": geometry.row_count}
        if geometry.row_count > 8 and "max_num_seqs" not in given
        else {}
    )
    given |= {"aborts_mid_step": True} if options.get("aborts") == "mid-step" else {}
    lines = [f"layers = {layers}  # Each with its window or chunk, and its head size."]
    return TestPart(
        template(__package__, "server"), [*lines, f"engine = Server(layers, {arguments(**given)})"]
    )
