"""Gives clients' commands to `EngineCore`, as `EngineCoreProc.run_busy_loop` does."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import FrameType
from typing import Any

from pydantic import ValidationError

from kvcheck.errors import StartUpRefused, one_line
from kvcheck.layers.scheduler.engine import NotePages, SchedulerEngine
from kvcheck.protocol import scheduler as p
from kvcheck.targets.vllm import model, settings
from kvcheck.targets.vllm.books import Books
from kvcheck.targets.vllm.configuration import vllm_config
from kvcheck.targets.vllm.connector import REMOTE_TOKENS
from kvcheck.targets.vllm.executor import Executor, described_executor
from kvcheck.targets.vllm.modules import Modules, blamed
from kvoracle import Geometry
from kvoracle.scheduler.commands import EndOfSequence

_REFUSES = "vLLM's start-up refuses it"
_ENDINGS = {
    "STOP": p.Ending.STOP,
    "LENGTH": p.Ending.LENGTH,
    "ABORT": p.Ending.ABORTED,
    "ERROR": p.Ending.FAILED,
}


class VLLMScheduler(SchedulerEngine):
    def __init__(self, modules: Modules, geometry: Geometry, options: Mapping[str, str]) -> None:
        self._modules, self._geometry = modules, geometry
        try:
            self._start_up(options)
        except (AssertionError, NotImplementedError, ValueError) as error:
            raise StartUpRefused(f"{_REFUSES}: {one_line(error)}") from error
        layout, core = self._executor.layout, self.core
        self.groups, self.loop_name = layout.groups, core.step_fn.__name__
        self.terms = p.Terms(core.vllm_config.model_config.max_model_len, salts=True)
        self._books = Books(core.scheduler, layout)
        self._row_pool = p.Pool("row", geometry.row_count, 1)  # The worker's records of requests.
        if any(isinstance(group, p.SlidingWindow | p.ChunkedLocal) for group in self.groups):
            self._executor.on_launch = self._show_tables
        self._inbox: list[Callable[[], object]] = []
        self._open: dict[str, None] = {}  # As the front end knows them.
        self._aborts_mid_step = options.get("aborts") == "mid-step"
        self._mid_step_abort: str | None = None
        self._arrivals = 0

    @blamed
    def _start_up(self, options: Mapping[str, str]) -> None:
        modules, geometry = self._modules, self._geometry
        layers = model.layers_of(geometry, options)
        described = described_executor(modules)
        try:
            config = vllm_config(modules, geometry, layers.values(), options, described)
        except ValidationError as error:  # pydantic has gathered what vLLM's validators raised.
            first = error.errors()[0]
            cause = ": ".join(
                [*map(str, first["loc"]), first["msg"].partition(" error, ")[2] or first["msg"]]
            )
            raise StartUpRefused(f"{_REFUSES}: {cause}") from error
        checkpoints = options.get("mamba_checkpoints") == "true"
        block_count = settings.block_count(geometry, options)
        self._executor = Executor(modules, config, layers, block_count, checkpoints)
        self.core = modules.core.EngineCore(config, lambda config: self._executor, False)

    def submit(self, request: p.Request) -> None:
        self._inbox.append(partial(self._add, request))

    def abort(self, name: str | None) -> None:
        if name and self._aborts_mid_step and not self._mid_step_abort:
            self._mid_step_abort = name
        else:
            self._inbox.append(partial(self._abort, name))

    def flush(self) -> None:
        self._inbox.append(partial(self._reset_prefix_cache, False))

    def pause(self, mode: p.PauseMode) -> None:
        self._inbox.append(partial(self.core.pause_scheduler, "keep", clear_cache=False))
        if mode is p.PauseMode.RETRACT:
            self._inbox.append(partial(self._reset_prefix_cache, True))

    def resume(self) -> None:
        self._inbox.append(self.core.resume_scheduler)

    def land(self, name: str, arrives: p.Arrival) -> None:
        self._executor.connector.arrivals[name] = arrives

    @blamed
    def step(self, outside: p.Outside) -> None:
        core, inbox, self._inbox = self.core, self._inbox, []
        self._outside = self._executor.outside = outside
        for receive in inbox:
            receive()
        late, self._mid_step_abort = self._mid_step_abort, None
        if self._has_work():
            if late:  # The input thread puts an abort into this queue, and into the usual one.
                core.aborts_queue.put_nowait([late])
            outputs, has_run = core.step_fn()
            for batch in (outputs or {}).values():
                self._deliver(batch.outputs)
            core.post_step(has_run)
        if late:
            self._abort(late)

    def snapshot(self) -> p.Snapshot:
        has_work, executor = self._has_work(), self._executor
        snapshot = self._books.snapshot(executor.steps_in_flight, has_work)
        if self._open:
            return snapshot
        rows = range(1 + len(executor.runner.batch), 1 + self._row_pool.pages)
        return snapshot._replace(free={**snapshot.free, self._row_pool: rows})

    def watch_pages(self, note: NotePages) -> None:
        block_pool, pool = self._books.block_pool, self._executor.layout.pool
        take, free = block_pool.get_new_blocks, block_pool.free_blocks

        def get_new_blocks(*args: Any, **kwargs: Any) -> Any:
            if blocks := take(*args, **kwargs):
                note("taken", pool, [block.block_id for block in blocks])
            return blocks

        def free_blocks(ordered_blocks: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
            if blocks := list(ordered_blocks):
                note("freed", pool, [block.block_id for block in blocks])
            return free(blocks, *args, **kwargs)

        block_pool.get_new_blocks, block_pool.free_blocks = get_new_blocks, free_blocks

    def schedules(self, frame: FrameType) -> bool:
        """Only what the core calls, and what that calls, as all frees end in one helper."""
        folder = self._modules.scheduler_folder
        if not frame.f_code.co_filename.startswith(folder):
            return False
        further = frame.f_back and frame.f_back.f_back
        return not (further and further.f_code.co_filename.startswith(folder))

    def _has_work(self) -> bool:
        return bool(self.core.scheduler.has_requests() or self.core.batch_queue)

    def _show_tables(self) -> None:
        """At a launch the most steps are in flight, and the windows have just moved on."""
        if (steps_in_flight := self._executor.steps_in_flight) > 1:
            nothing_free = {self._executor.layout.pool: ()}
            self._outside.inspect(p.Snapshot(nothing_free, self._books.running(), steps_in_flight))

    def _add(self, request: p.Request) -> None:
        options, self._arrivals = request.options, self._arrivals + 1
        remote = {"kv_transfer_params": {REMOTE_TOKENS: options.remote}}
        sampling = self._modules.sampling.SamplingParams(
            max_tokens=options.new,
            temperature=0,
            stop_token_ids=None if request.stop_token is None else [request.stop_token],
            ignore_eos=options.eos is EndOfSequence.IGNORED,
            extra_args=remote if self._geometry.transfer else None,
        )
        self._open[request.name] = None
        self.core.add_request(
            self._modules.request.Request(
                request_id=request.name,
                prompt_token_ids=list(request.prompt),
                sampling_params=sampling,
                pooling_params=None,
                arrival_time=float(self._arrivals),
                cache_salt=str(options.salt) if options.salt else None,
                priority=-options.priority,  # In vLLM the lower goes first.
                block_hasher=self.core.request_block_hasher,
            )
        )

    def _abort(self, name: str | None) -> None:
        """The core sends nothing back: it is the front end that ends the request."""
        self.core.abort_requests(None if name is None else [name])
        for each in [each for each in self._open if name in (None, each)]:
            del self._open[each]
            self._outside.receive(p.Output(each, (), p.Ending.ABORTED))

    def _reset_prefix_cache(self, reset_running_requests: bool) -> None:
        try:
            is_reset = self.core.reset_prefix_cache(reset_running_requests)
        except RuntimeError:  # It goes back to the client, and says that a load holds blocks.
            if not (self._geometry.transfer and reset_running_requests):
                raise
            is_reset = False
        if is_reset:
            self._outside.flushed()

    def _deliver(self, outputs: Iterable[Any]) -> None:
        for output in outputs:
            ending = None
            if (reason := output.finish_reason) is not None:
                ending = _ENDINGS.get(reason.name, p.Ending.FAILED)
                self._open.pop(output.request_id, None)
            self._outside.receive(p.Output(output.request_id, output.new_token_ids, ending))
