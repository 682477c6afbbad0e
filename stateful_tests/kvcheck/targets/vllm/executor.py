"""The executor that `EngineCore` talks to: one worker, with as much memory as the trace says."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from kvcheck.protocol.scheduler import Outside
from kvcheck.targets.vllm import model
from kvcheck.targets.vllm.connector import WorkerHalf
from kvcheck.targets.vllm.layout import Layout
from kvcheck.targets.vllm.modules import Modules, construct
from kvcheck.targets.vllm.runner import Runner


class _Future:
    def __init__(self, result: Callable[[], Any]) -> None:
        self.result = result

    def done(self) -> bool:
        """Older releases schedule ahead only while the oldest step says that it is unfinished."""
        return False


class Executor:
    def __init__(
        self,
        modules: Modules,
        config: Any,
        layers: Mapping[str, model.Layer],
        block_count: int,
        checkpoints: bool,
    ) -> None:
        self._modules, self.vllm_config, self._block_count = modules, config, block_count
        self._layers, self._checkpoints = layers, checkpoints
        self.max_concurrent_batches = 2 if config.scheduler_config.async_scheduling else 1
        self.steps_in_flight = 0
        self.outside: Outside
        self.on_launch: Callable[[], None] = lambda: None
        self._sampled: dict[str, list[int]] = {}

    def __getattr__(self, name: str) -> Any:
        """The other calls set up or measure a device, and have no worker to answer them."""
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: []

    def get_kv_cache_specs(self) -> list[dict[str, Any]]:
        arguments = self.vllm_config, self._checkpoints
        layers = self._layers.items()
        return [{n: model.kv_cache_of(self._modules, layer, *arguments) for n, layer in layers}]

    get_kv_cache_layer_configs = get_kv_cache_specs

    def get_supported_kv_cache_layouts(self) -> list[list[str]]:
        return [["LBNHC"]]

    def determine_available_memory(self) -> list[int]:
        config = self.vllm_config
        block_size, layers = config.cache_config.block_size, self._layers.values()
        sizes = [model.page_bytes(layer, block_size) for layer in layers]
        is_one_group = config.scheduler_config.disable_hybrid_kv_cache_manager
        return [self._block_count * (sum(sizes) if is_one_group else max(sizes))]

    def initialize_from_config(self, plans: list[Any]) -> None:
        self.layout = Layout(plans[0], self._layers, self.vllm_config.speculative_config)
        self.runner = Runner(self.layout, self.vllm_config)
        self.connector = WorkerHalf(self._modules, self.layout, self.runner.mamba)

    def execute_model(self, step: Any, non_block: bool = False) -> _Future:
        """Its result is None if there are tokens to sample."""
        self._sampled = sampled = self.runner.run(self.outside, step, self.steps_in_flight)
        self.steps_in_flight += bool(sampled)
        self.on_launch()
        orders = step.kv_connector_metadata or []
        self._output = output = construct(
            self._modules.outputs.ModelRunnerOutput,
            req_ids=list(sampled),
            req_id_to_index={name: index for index, name in enumerate(sampled)},
            sampled_token_ids=list(map(list, sampled.values())),
            kv_connector_output=self.connector.after_forward(
                self.outside, orders, self.steps_in_flight
            ),
        )
        return _Future(lambda: None if sampled else output)

    def sample_tokens(self, grammar: object, non_block: bool = False) -> Any:
        output = self._output

        def take() -> Any:
            self.steps_in_flight -= bool(output.req_ids)
            return output

        return _Future(take) if non_block else take()

    def take_draft_token_ids(self) -> Any:
        names = [name for name in self._sampled if name in self.runner.batch]
        drafts = [list(self.runner.batch[name].drafts) for name in names]
        return self._modules.outputs.DraftTokenIds(names, drafts)


@cache
def described_executor(modules: Modules) -> type:
    """What `VllmConfig` asks which executor there is, and whether it can schedule ahead."""
    base = modules.load("v1.executor.abstract").Executor
    return type("Executor", (base,), {"supports_async_scheduling": classmethod(lambda cls: True)})
