"""Carries out each command with SGLang's own code, in the order in which its scheduler would."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcheck.layers.allocator.engine import AllocatorEngine
from kvcheck.layers.cache.engine import CacheEngine
from kvcheck.targets.loading.placeholders import Stub
from kvcheck.targets.sglang.allocators import fingerprint, free_pages
from kvcheck.targets.sglang.blame import blamed
from kvcheck.targets.sglang.cache import catalog, preallocation, trees
from kvcheck.targets.sglang.cache.requests import Request, Stage
from kvcheck.targets.sglang.cache.server_setup import ServerSetup, core_of
from kvoracle import Geometry, Variant
from kvoracle.cache.snapshot import CachedPage, Row

# It has no draft model, and unlike EAGLE it keys the tree by single tokens.
_SPECULATION = "NGRAM"
_NO_PENALTIES = Stub("sampling state", penalizer_orchestrator=Stub("penalizer", is_required=False))
_STAGES = {
    "prefill": (Stage.ADMITTED, Stage.BETWEEN_CHUNKS),
    "preallocate": (Stage.ADMITTED,),
    "checkpoint": (Stage.PREFILLED,),
    "decode": (Stage.RUNNING, Stage.ABOUT_TO_DECODE),
    "reserve": (Stage.RUNNING, Stage.ABOUT_TO_DECODE),
    "finish": (Stage.PREFILLED, Stage.BETWEEN_CHUNKS, Stage.RUNNING),
    "commit": (Stage.VERIFYING,),
    "retract": (Stage.RUNNING,),
    "unlock_swa": (Stage.RUNNING,),
}


class SGLangCache(CacheEngine):
    def __init__(self, server: ServerSetup, geometry: Geometry, tree: Any) -> None:
        self._server = server
        self._api = server.api
        self._geometry = geometry
        self._tree = tree
        self._requests: dict[str, Request] = {}
        self._retracted: dict[str, Request] = {}
        self._in_group = False
        self._is_rust = core_of(tree) == catalog.RUST
        self._key_by_slot = trees.no_keys(geometry)
        self.allocator = AllocatorEngine(
            tree.token_to_kv_pool_allocator, free_pages, fingerprint=fingerprint
        )
        self.caches_prefixes = not tree.disable
        self.operations = {
            "admit": "match_prefix",
            "prefill": "prepare_for_extend",
            "decode": "prepare_for_decode",
            "reserve": "spec_prepare_for_decode",
            "commit": "commit",
            "checkpoint": "checkpoint" if hasattr(tree, "checkpoint") else "cache_unfinished_req",
            "finish": "release_kv_cache",
            "abort": "release_kv_cache",
            "retract": "retract",
            "unlock_swa": "maybe_evict_swa",
            "evict": "evict",
            "flush": "reset",
            "free_group_begin": "free_group_begin",
            "free_group_end": "free_group_end",
        }
        is_unified = core_of(tree) and not tree.disable
        if geometry.hybrid and is_unified and preallocation.queue_class(self._api):
            self.operations["preallocate"] = "_pre_alloc"

    @blamed
    def why_not(self, command: str, requests: Sequence[str]) -> str | None:
        if command == "admit_shielded" and self._geometry.variant is not Variant.PURE_SWA:
            return "only all-SWA models shield their prompt in SGLang"
        for request in (self._requests[name] for name in requests if name in self._requests):
            if request.stage not in _STAGES.get(command, Stage):
                stage = request.stage.name.lower().replace("_", " ")
                return f"SGLang's scheduler gives no {command} to a request that is {stage}"
            if command == "finish" and not request.prompt_done:
                return "SGLang ends a request in the middle of its prompt only by an abort"
            if command == "preallocate" and request.req.output_ids:
                return "SGLang's decode server restores a retracted request, with no match"
            if command == "decode" and request.speculates:
                return "a request that speculates has no plain decode in SGLang"
            if command == "unlock_swa" and (reason := self._why_no_unlock(request)):
                return reason
        return None

    def _why_no_unlock(self, request: Request) -> str | None:
        window = self._geometry.window
        if self._in_group:
            return "SGLang unlocks early only in a free group of its own"
        if request.req.decode_batch_idx < window:
            return "SGLang unlocks early only after a window of decode steps"
        if request.protected < window:
            return "SGLang unlocks early only where the lock spans a window"
        return None

    @blamed
    def admit(self, request: str, prompt: bytes, shielded: bool) -> None:
        admitted = self._retracted.pop(request, None) or Request(
            self._api.new_request(request, prompt, self._geometry.row_length), shielded
        )
        admitted.stage, admitted.prompt_length = Stage.ADMITTED, len(prompt)
        admitted.req.init_next_round_input(self._tree)
        self._api.lock_match(self._tree, admitted.req)
        self._requests[request] = admitted

    @blamed
    def prefill(self, batch: Sequence[tuple[str, int]]) -> Tensor | None:
        chunks = [(self._requests[name], count) for name, count in batch]
        pages_for = self._geometry.pages_for
        if not self._fits(
            sum(pages_for(r.committed + count) - pages_for(r.committed) for r, count in chunks)
        ):
            return None
        for request, count in chunks:
            if request.stage is Stage.BETWEEN_CHUNKS:
                request.req.init_next_round_input()
            request.plan_chunk(request.committed + count)
        extend = self._api.new_batch(self._tree, [request.req for request, _ in chunks])
        extend.prepare_for_extend()
        for request, _ in chunks:
            request.stage = Stage.PREFILLED
            if request.shielded:
                request.raise_shield()
        slots: Tensor = extend.out_cache_loc
        return slots

    @blamed
    def preallocate(self, request: str) -> bool:
        arriving = self._requests[request]
        if not self._fits(self._geometry.pages_for(arriving.prompt_length)):
            return False
        preallocation.preallocate(self._api, self._tree, arriving.req)
        arriving.stage = Stage.PREFILLED
        return True

    @blamed
    def decode(self, batch: Sequence[tuple[str, int]]) -> Tensor | None:
        running = self._running_batch([name for name, _ in batch])
        if not running.check_decode_mem():
            return None
        for name, token in batch:
            self._requests[name].req.output_ids.append(token)
            self._requests[name].stage = Stage.RUNNING
        running.prepare_for_decode()
        slots: Tensor = running.out_cache_loc
        return slots

    @blamed
    def reserve(self, requests: Sequence[str], token_count: int) -> bool:
        running = self._running_batch(requests, _SPECULATION)
        with self._speculation(token_count), _next_token_sampled(running.reqs):
            if not running.check_decode_mem():
                return False
            running.prepare_for_decode()
        for name in requests:
            self._requests[name].stage = Stage.VERIFYING
            self._requests[name].speculates = True
        return True

    @blamed
    def commit(self, request: str, tokens: bytes) -> None:
        self._requests[request].accept(tokens)
        self._requests[request].stage = Stage.RUNNING

    @blamed
    def checkpoint(self, request: str) -> None:
        unfinished = self._requests[request]
        done = unfinished.prompt_done
        self._api.checkpoint(self._tree, unfinished.req, is_last_chunk=done)
        unfinished.stage = Stage.RUNNING if done else Stage.BETWEEN_CHUNKS

    @blamed
    def finish(self, request: str) -> None:
        with self._leaving(request) as leaving:
            self._api.release(self._tree, leaving.req, insert=True)

    @blamed
    def abort(self, request: str) -> None:
        with self._leaving(request) as leaving:
            if leaving.stage is Stage.ADMITTED:
                self._api.unlock_match(self._tree, leaving.req)
            else:
                self._api.release(self._tree, leaving.req, insert=False)

    @blamed
    def retract(self, request: str) -> None:
        with self._leaving(request) as leaving:
            self._api.retract(self._tree, leaving.req)
        self._retracted[request] = leaving

    @blamed
    def unlock_swa(self, request: str) -> None:
        """The start of a decode step, with the switch on that lets it unlock."""
        running = self._running_batch([request])
        running.forward_mode = self._api.forward_modes.DECODE
        with self._api.early_unlock_switch.override(True), _next_token_sampled(running.reqs):
            running.maybe_evict_swa()
        self._requests[request].stage = Stage.ABOUT_TO_DECODE

    @blamed
    def evict(self, full_tokens: int, swa_tokens: int) -> None:
        self._api.evict(self._tree, full_tokens, swa_tokens)

    @blamed
    def flush(self) -> None:
        self._tree.reset()
        self._tree.req_to_token_pool.clear()
        self.allocator.allocator.clear()

    def free_group_begin(self) -> None:
        self._in_group = True
        super().free_group_begin()

    def free_group_end(self) -> None:
        self._in_group = False
        super().free_group_end()

    def fingerprint(self) -> Hashable:
        """What decides which commands SGLang's scheduler could give next."""
        return frozenset(
            (name, request.stage, request.speculates, request.req.decode_batch_idx)
            for name, request in self._requests.items()
        )

    def cached_pages(self) -> Sequence[CachedPage]:
        if self._is_rust:
            return trees.rust_pages(self._tree.tree_core, self._geometry, self._key_by_slot)
        if self.caches_prefixes or hasattr(self._tree, "root_node"):
            return trees.python_pages(self._tree, self._geometry)
        return ()

    def pages_along(self, tokens: bytes) -> Sequence[CachedPage] | None:
        if self._is_rust or not self.caches_prefixes:
            return None
        return trees.python_pages(self._tree, self._geometry, tokens)

    def rows(self, known: Mapping[str, Row]) -> Mapping[str, Row]:
        rows = {n: known.get(n) or request.row(self._tree) for n, request in self._requests.items()}
        for name in rows.keys() - known.keys() if self._is_rust else ():
            self._note_written_tokens(self._requests[name].tokens, rows[name])
        return rows

    def sizes(self) -> Mapping[str, int]:
        return trees.sizes(self._tree, self._geometry.variant)

    def _note_written_tokens(self, tokens: list[int], row: Row) -> None:
        keys = np.frombuffer(bytes(tokens), np.uint8)
        for column, shifted in enumerate((keys, keys[1:])[: 1 + self._geometry.bigram]):
            own = shifted[row.protected : row.committed]
            slots = row.slots[row.protected : row.protected + len(own)]
            self._key_by_slot[column].put(slots, own[: len(slots)], mode="clip")

    def _fits(self, page_count: int) -> bool:
        """SGLang raises when a prefill finds no room, and relies on a budget to prevent that."""
        sizes = self.sizes()
        return all(
            page_count * self._geometry.page_size
            <= sizes[f"{pool}_available"] + sizes[f"{pool}_evictable"]
            for pool in (("full", "swa") if self._geometry.hybrid else ("full",))
        )

    def _running_batch(self, names: Sequence[str], algorithm: str | None = None) -> Any:
        """Builds the decode batch that SGLang would get by merging and filtering earlier ones."""
        requests = [self._requests[name] for name in names]
        batch = self._api.new_batch(self._tree, [request.req for request in requests], algorithm)
        columns = [[r.row_index for r in requests], [r.committed for r in requests]]
        device = self._tree.req_to_token_pool.device
        on_host = torch.tensor(columns, dtype=torch.int64, pin_memory=device != "cpu")
        batch.req_pool_indices_cpu, batch.seq_lens_cpu = on_host
        batch.req_pool_indices, batch.seq_lens = on_host.to(device, non_blocking=True, copy=True)
        batch.orig_seq_lens = batch.seq_lens
        batch.sampling_info = _NO_PENALTIES
        return batch

    @contextmanager
    def _leaving(self, name: str) -> Iterator[Request]:
        """SGLang allows spare slots at a release only on a server that speculates."""
        request = self._requests.pop(name)
        if request.speculates:
            with self._speculation(1):
                yield request
        else:
            yield request

    def _speculation(self, draft_count: int) -> Any:
        return self._api.context.get_spec().override(
            speculative_algorithm=_SPECULATION, speculative_num_draft_tokens=draft_count
        )


@contextmanager
def _next_token_sampled(reqs: Sequence[Any]) -> Iterator[None]:
    """Adds a dummy output token: SGLang expects a sampled one that has no slot yet."""
    for req in reqs:
        req.output_ids.append(0)
    try:
        yield
    finally:
        for req in reqs:
            req.output_ids.pop()
