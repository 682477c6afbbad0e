"""Calls vLLM's `EngineCore` with no oracle, around a worker that always says the same token.

python stateful_tests/direct/vllm_core.py vllm==0.36.0 TRACE...

Of kvcheck's adapter it uses only the start-up and the connector's half in the scheduler. It sends
each trace's commands, runs 2,000 more iterations, and prints what went wrong for whom.
"""

import sys
from concurrent.futures import Future
from pathlib import Path

from kvcheck.layers.trace_format import read_trace
from kvcheck.targets import load_target
from kvcheck.targets.loaded import LoadedTarget
from kvoracle.scheduler import commands as c
from kvoracle.tokens import spell

TOKEN = 200
loaded = LoadedTarget(load_target(sys.argv[1], "cpu"))

from vllm.sampling_params import SamplingParams  # noqa: E402
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput  # noqa: E402
from vllm.v1.request import Request  # noqa: E402


def finished(result):
    (future := Future()).set_result(result)
    return future


def common_length(a, b):
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


class Worker:
    """It rejects every draft. It notes a request that starts from KV which cannot be there."""

    def __init__(self, core):
        self.core, self.complaints = core, []
        self.computed = []  # Each token sequence that has been run or loaded.
        self.known, self.loads, self.arrivals = {}, {}, {}

    def execute_model(self, step, non_block=False):
        for new in step.scheduled_new_reqs:
            self.admit(new.req_id, list(new.prefill_token_ids), new)
        names, sampled = list(step.num_scheduled_tokens), []
        for name, count in step.num_scheduled_tokens.items():
            tokens, position = self.known[name]
            position += count - len(step.scheduled_spec_decode_tokens.get(name, ()))
            self.computed.append(tokens[:position])
            sampled.append([TOKEN] * (position >= len(tokens)))
            self.known[name] = tokens + sampled[-1], position
        self.loads |= {order.request: order for order in step.kv_connector_metadata or ()}
        self.output = ModelRunnerOutput(names, sampled, kv_connector_output=self.land())
        return finished(None if names else self.output)

    def admit(self, name, tokens, new):
        self.known[name] = tokens, (start := new.num_computed_tokens)
        there = max((common_length(tokens, each) for each in self.computed), default=0)
        size = self.core.vllm_config.cache_config.block_size
        if start and len(new.block_ids) == 1 and not new.block_ids[0][(start - 1) // size]:
            self.complaints.append(f"{name} starts at {start}, just behind a null block")
        elif start > there:
            self.complaints.append(f"{name} starts at {start}, though only {there} were computed")

    def land(self):
        result = KVConnectorOutput(finished_recving=set())
        for name in [name for name in self.arrivals if name in self.loads]:
            order, arrives = self.loads.pop(name), self.arrivals.pop(name)
            result.finished_recving.add(name)
            if arrives is c.Arrival.WHOLE:
                self.computed.append(
                    list(self.core.scheduler.requests[name].prompt_token_ids)[: order.stop]
                )
            elif arrives is c.Arrival.HALF and len(order.tables) == 1:
                result.invalid_block_ids.add(order.tables[0][-1])
            else:
                result.failed_recving.add(name)
        return result

    def sample_tokens(self, grammar, non_block=False):
        return finished(self.output) if non_block else self.output

    def take_draft_token_ids(self):
        drafts = [0] * self.core.vllm_config.speculative_config.num_speculative_tokens
        return DraftTokenIds(self.output.req_ids, [drafts for _ in self.output.req_ids])

    def collective_rpc(self, method):
        pass

    def reset_mm_cache(self):
        pass

    reset_encoder_cache = reset_mm_cache


def serve(core, steps):
    core.model_executor = worker = Worker(core)
    texts = {}
    for step in (*steps, *[c.Step()] * 2000):
        if isinstance(step, c.Submit | c.Follow):
            prompt = texts.get(getattr(step, "earlier", None), []) + list(spell(step.prompt))
            texts[step.request] = prompt + [TOKEN] * (step.stop or step.new)
            remote = {"kv_transfer_params": {"remote_tokens": step.remote}}
            sampling = SamplingParams(max_tokens=step.stop or step.new, extra_args=remote)
            options = {"priority": -step.priority, "block_hasher": core.request_block_hasher}
            core.add_request(Request(step.request, prompt, sampling, None, **options))
        elif isinstance(step, c.Land):
            worker.arrivals[step.request] = step.arrives
        elif isinstance(step, c.Abort):
            core.abort_requests([step.request])
        elif isinstance(step, c.Pause):
            core.pause_scheduler("keep", clear_cache=step.mode is c.PauseMode.RETRACT)
        elif isinstance(step, c.Resume):
            core.resume_scheduler()
        elif core.scheduler.has_requests() or core.batch_queue:
            core.post_step(core.step_fn()[1])
    assert not worker.loads, "the trace leaves a load on its way"
    return worker.complaints + [f"{name} never ends" for name in core.scheduler.requests]


for path in map(Path, sys.argv[2:]):
    trace = read_trace(path).trace
    core = loaded.target.build(loaded.adopt(trace.setup)[0]).core
    print(f"{path.stem}: {'; '.join(serve(core, trace.steps)) or 'all is served'}")
