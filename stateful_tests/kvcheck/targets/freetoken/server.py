"""Builds FreeToken's real scheduler and pools, around stand-ins for the model and the sockets."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvcheck.targets.loading.placeholders import Stub
from kvcheck.targets.loading.release import Release


class Shape(NamedTuple):
    page_size: int
    pages: int
    swa_slots: int  # 0 for a model with no window.
    window: int
    row_count: int
    row_length: int
    device: str = "cuda"


class Settings(NamedTuple):
    """A server's, with FreeToken's defaults."""

    max_running_req: int = 4
    max_extend_tokens: int = 8192
    swa_eviction_interval: int = 128


Model = Callable[[Any], list[int]]  # Samples a token for each request of a batch.


class Output(NamedTuple):
    """Of one forward pass."""

    next_tokens_gpu: Tensor
    next_tokens_cpu: Tensor
    # The scheduler's one intended wait, for the model, is left out.
    copy_done_event: Any = SimpleNamespace(synchronize=lambda: None)


def common_length(a: Tensor, b: Tensor) -> int:
    """Replaces the radix tree's C++ key comparison, and rejects the same inputs."""
    for key in (a, b):
        is_vector = key.dim() == 1 and key.is_contiguous() and not key.is_cuda
        if not is_vector or key.dtype != a.dtype or key.dtype not in (torch.int32, torch.int64):
            raise TypeError("keys must be contiguous host vectors, both int32 or both int64")
    x, y = a.numpy(), b.numpy()
    length = min(len(x), len(y))
    differences = np.flatnonzero(x[:length] != y[:length])
    return int(differences[0]) if len(differences) else length


def _nothing(*arguments: object) -> None:
    return None


def _zeros(batch: Any) -> list[int]:
    return [0] * len(batch.reqs)


def _decode(tokens: list[int]) -> str:
    """A token is a character, so that a stop string can stand for a stop token."""
    return "".join(map(chr, tokens))


class Server:
    def __init__(self, release: Release) -> None:
        self.release = release
        release.module("kernel").fast_compare_key = common_length
        engine = release.module("engine")
        engine.EngineConfig, engine.Engine = object, lambda config: config.engine
        release.module("distributed").set_tp_info(0, 1)
        self._scheduler = release.module("scheduler.scheduler")
        self._scheduler.load_tokenizer = lambda path: Stub("tokenizer", decode=_decode)
        for name in ("load_eos_token_ids", "gpu_identity"):
            setattr(self._scheduler, name, lambda *arguments: frozenset())
        self.messages = release.module("message")

    def start(self, asked: Shape, cache: str, settings: Settings, model: Model = _zeros) -> Any:
        """A scheduler with the rows, context and SWA pool that FreeToken's start-up would give it.

        `asked.swa_slots` pins the radix cache's SWA pool, which FreeToken raises to its minimum.
        With 0 there and a window, FreeToken takes its default share of the full pool.
        """
        self.evict_every(settings.swa_eviction_interval)  # The minimum depends on it.
        context = min(asked.row_length, asked.pages * asked.page_size)
        shape = asked._replace(
            swa_slots=self._swa_slots(asked, cache, settings) if asked.window else 0,
            row_count=settings.max_running_req,
            row_length=context,
        )
        return self.scheduler(shape, cache, model, settings.max_extend_tokens)

    def evict_every(self, interval: int) -> None:
        """For the whole process: FreeToken reads it from the environment once, on import."""
        self.release.module("scheduler.cache")._SWA_EVICTION_INTERVAL = interval

    def pool(self, shape: Shape) -> Any:
        """With one number for each K and V. A model with no window has no pool to manage."""
        if not shape.swa_slots:
            return None
        group = self.release.module("models.config").KVCacheGroupSpec
        return self.release.module("kvcache.hybrid_swa_pool").HybridSWAKVCache(
            groups=[group("full", (0,), 1, 1, None), group("swa", (1,), 1, 1, shape.window)],
            num_layers=2,
            num_full_pages=shape.pages + 1,  # As a server does, for the padding request.
            page_size=shape.page_size,
            dtype=torch.float16,
            device=torch.device(shape.device),
            num_swa_tokens=shape.swa_slots + 1,  # Slot 0 means no peer.
        )

    def scheduler(
        self, shape: Shape, cache: str, model: Model = _zeros, max_extend_tokens: int = 8192
    ) -> Any:
        """`cache` is "radix" or "naive". Its owner sets `receive_msg` if it runs a loop."""
        groups = (
            [Stub("KV group", is_swa=True, sliding_window=shape.window)] if shape.swa_slots else []
        )
        config = Stub(
            "settings",
            engine=self._engine(shape, model),
            model_config=Stub(
                "model_config",
                kv_cache_group_specs=lambda: groups,
                attention_groups=(),
                model_is_mrope=False,
            ),
            cache_type="swa_radix" if cache == "radix" and groups else cache,
            page_size=shape.page_size,
            max_running_req=shape.row_count,
            max_extend_tokens=max_extend_tokens,
            model_path="",
            special_token_ckpt=False,
            decode_log_interval=40,
            moe_collect_stats=False,
            offline_mode=True,
            tp_info=self.release.module("distributed").get_tp_info(),
        )
        scheduler = self._scheduler.Scheduler(config)
        scheduler.send_result = _nothing
        return scheduler

    def request(self, uid: int, prompt: list[int], max_tokens: int, stop: int | None = None) -> Any:
        """The message with which a request arrives."""
        sampling = self.release.module("core").SamplingParams(
            max_tokens=max_tokens, stop_strs=[] if stop is None else [_decode([stop])]
        )
        tokens = torch.tensor(prompt, dtype=torch.int32)
        return self.messages.UserMsg(uid=uid, input_ids=tokens, sampling_params=sampling)

    def _swa_slots(self, asked: Shape, cache: str, settings: Settings) -> int:
        group = Stub("KV group", is_swa=True, sliding_window=asked.window)
        config = Stub(
            "settings",
            model_config=Stub(
                "model_config",
                kv_cache_group_specs=lambda: [group],
                swa_attention_group=lambda: group,
            ),
            page_size=asked.page_size,
            max_running_req=settings.max_running_req,
            max_forward_len=settings.max_extend_tokens,
            swa_num_pages_override=asked.swa_slots or None,
            swa_full_tokens_ratio=0.2,
        )
        sizing = self.release.module("kvcache.hybrid_swa_pool")
        if cache == "naive":
            return int(sizing._naive_swa_num_tokens(config)) - 1
        return int(sizing._swa_paged_num_tokens(config, asked.pages + 1)) - 1

    def _engine(self, shape: Shape, model: Model) -> Stub:
        def forward_batch(batch: Any, sampling: object) -> Output:
            tokens = torch.tensor(model(batch), dtype=torch.int32)
            for request in batch.reqs:
                request.complete_one()
            on_device = tokens.pin_memory().to(shape.device, non_blocking=True)
            return Output(on_device, tokens)

        width = -(-shape.row_length // shape.page_size) * shape.page_size
        table = torch.zeros((shape.row_count + 1, width), dtype=torch.int32, device=shape.device)
        return Stub(
            "engine",
            device=table.device,
            stream=torch.cuda.current_stream(),
            page_table=table,
            num_pages=shape.pages,
            max_seq_len=shape.row_length,
            kv_cache=self.pool(shape),
            linear_state_pool=None,
            encoder_cache=None,
            tp_cpu_group=None,
            graph_runner=Stub(
                "graph_runner", pad_batch=lambda batch: setattr(batch, "padded_reqs", batch.reqs)
            ),
            attn_backend=Stub("attn_backend", prepare_metadata=_nothing),
            sampler=Stub("sampler", prepare=_nothing),
            forward_batch=forward_batch,
        )
