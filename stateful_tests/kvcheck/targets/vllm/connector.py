"""A KV connector to a store that has a prefix of some prompts, and loads it once for each.

Its loads are asynchronous, as NIXL's are. The trace says when each lands, and how much of it.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from kvcheck.protocol.scheduler import Arrival, Load, Outside
from kvcheck.targets.vllm.layout import Layout, Tables
from kvcheck.targets.vllm.mamba import Mamba
from kvcheck.targets.vllm.modules import Modules, construct, field_names, nothing

_NAME = "KVCheckConnector"
REMOTE_TOKENS = "remote_tokens"  # In a request's `kv_transfer_params`.


class Order(NamedTuple):
    """What the connector's half in the scheduler tells its half in the worker."""

    request: str
    start: int
    stop: int
    tables: Tables


@cache
def register(modules: Modules) -> str:
    """With vLLM's own factory. Gives the connector's name."""
    base = modules.load("distributed.kv_transfer.kv_connector.v1.base")
    factory = modules.load("distributed.kv_transfer.kv_connector.factory").KVConnectorFactory
    vars(base)[_NAME] = type(_NAME, (_SchedulerHalf, base.KVConnectorBase_V1, base.SupportsHMA), {})
    factory.register_connector(_NAME, base.__name__, _NAME)
    return _NAME


class _SchedulerHalf:
    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = nothing

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)  # type: ignore[call-arg]
        specs = (getattr(g, "kv_cache_spec", g) for g in kv_cache_config.kv_cache_groups)
        context = vllm_config.model_config.max_model_len
        # A Mamba group with no prefix caching has one block, as long as the context.
        self._grid = math.lcm(*(spec.block_size for spec in specs if spec.block_size < context))
        self._starts: dict[str, int] = {}
        self._orders: list[Order] = []

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        stored = min(request.kv_transfer_params[REMOTE_TOKENS], request.num_prompt_tokens - 1)
        count = max(0, stored - stored % self._grid - num_computed_tokens)
        self._starts[request.request_id] = num_computed_tokens
        return count, count > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        start = self._starts.pop(name := request.request_id, 0)
        if num_external_tokens:
            request.kv_transfer_params[REMOTE_TOKENS] = 0
            stop = start + num_external_tokens
            self._orders.append(Order(name, start, stop, blocks.get_block_ids()))

    def build_connector_meta(self, scheduler_output: Any) -> list[Order]:
        orders, self._orders = self._orders, []
        return orders

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        return False, None


class _InOrder(set[str]):
    """The order of a plain set of strings differs from process to process."""

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(super().__iter__()))


class WorkerHalf:
    """As `post_forward` of `ActiveKVConnector`, in `v1/worker/gpu/kv_connector.py`."""

    def __init__(self, modules: Modules, layout: Layout, mamba: Mamba | None) -> None:
        self._output = modules.outputs.KVConnectorOutput
        self._layout, self._mamba = layout, mamba
        self._orders: dict[str, Order] = {}
        self.arrivals: dict[str, Arrival] = {}

    def after_forward(self, outside: Outside, orders: list[Order], steps_in_flight: int) -> Any:
        """Starts those loads. Gives the `KVConnectorOutput` for those that have ended, or None."""
        layout, mamba = self._layout, self._mamba
        for order in orders:
            self._orders[order.request] = name, start, stop, tables = order
            states = [mamba.last_state(tables[at.group], stop) for at in layout.mamba if mamba]
            slots = (
                layout.slots(layout.attention, tables),
                layout.slots(layout.draft_layers, tables),
            )
            outside.load(Load(name, start, stop, *slots, tuple(states)), steps_in_flight)
        if not self.arrivals:
            return None
        failed, invalid = _InOrder(), set[int]()
        for name, arrives in self.arrivals.items():
            outside.landed(name, self._end(self._orders.pop(name), arrives, failed, invalid))
        ended, self.arrivals = _InOrder(self.arrivals), {}
        return construct(
            self._output, finished_recving=ended, failed_recving=failed, invalid_block_ids=invalid
        )

    def _end(self, order: Order, arrives: Arrival, failed: set[str], invalid: set[int]) -> int:
        """Notes a failure in the way that this release has, and gives how far the load has come.

        Blocks can be named only in a model with one group. Without either way, nothing fails.
        """
        layout, has_failed = self._layout, "failed_recving" in field_names(self._output)
        if arrives is Arrival.WHOLE:
            return order.stop
        if (
            layout.group_count == 1
            and layout.attention
            and not (has_failed and arrives is Arrival.NOTHING)
        ):
            size = layout.attention[0].block_size
            columns = [
                c for c in range(order.start // size, order.stop // size) if order.tables[0][c]
            ]
            if not (lost := columns[len(columns) // 2 if arrives is Arrival.HALF else 0 :]):
                return order.stop
            invalid.update(order.tables[0][column] for column in lost)
            return lost[0] * size
        if not has_failed:
            return order.stop
        failed.add(order.request)
        return order.start
