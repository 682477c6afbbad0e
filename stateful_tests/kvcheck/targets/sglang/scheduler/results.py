"""A forward step's result. Waiting for it is the one wait that the loop is allowed."""

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any

import torch

from kvcheck.sync import unheard
from kvcheck.targets.sglang.scheduler.modules import Modules

_READS = ("tolist", "cpu", "to")


def on_device(values: list[int], dtype: torch.dtype) -> torch.Tensor:
    """With no wait, which would end the work that is under way."""
    return torch.tensor(values, dtype=dtype, pin_memory=True).to("cuda", non_blocking=True)


def step_result(modules: Modules, batch: Any, tokens: list[int], overlap: bool) -> Any:
    sampled = on_device(tokens, torch.int64)
    # Under overlap the loop must wait for the copy to the host, and not for the device.
    if not overlap:
        _allow_reads(sampled)
    logits = modules.load("layers.logits_processor").LogitsProcessorOutput(next_token_logits=None)
    if batch.return_logprob:
        _add_logprobs(logits, batch, tokens)
    if batch.return_hidden_states:
        lengths = [1] * len(tokens) if batch.forward_mode.is_decode() else batch.extend_lens
        each = [
            [token] for token, count in zip(tokens, lengths, strict=False) for _ in range(count)
        ]
        logits.hidden_states = torch.tensor(each, dtype=torch.float32)
    return _result_class(modules)(
        logits_output=logits, next_token_ids=sampled, can_run_cuda_graph=False
    )


def verification_result(modules: Modules, batch: Any, tokens: list[list[int]]) -> Any:
    """`tokens` has each row's accepted drafts, and one more. The rest of its stride is junk."""
    stride = modules.context.get_spec().speculative_num_draft_tokens
    padded = [token for own in tokens for token in (*own, *[0] * (stride - len(own)))]
    sampled, counts = on_device(padded, torch.int32), on_device([*map(len, tokens)], torch.int32)
    lengths = batch.seq_lens + counts
    if modules.context.get_schedule().disable_overlap_schedule:
        _allow_reads(sampled, counts, lengths)
    return _result_class(modules)(
        logits_output=modules.load("layers.logits_processor").LogitsProcessorOutput(None),
        next_token_ids=sampled,
        accept_lens=counts,
        new_seq_lens=lengths,
        speculative_num_draft_tokens=stride,
        can_run_cuda_graph=False,
    )


def _allow_reads(*results: torch.Tensor) -> None:
    for result, name in product(results, _READS):
        setattr(result, name, _allowed(result, name))


def _add_logprobs(logits: Any, batch: Any, tokens: list[int]) -> None:
    """Like hidden states, they are on the host already, as only where they go is checked."""
    logits.next_token_logprobs = logprobs = -torch.tensor(tokens, dtype=torch.float32)
    logits.next_token_top_logprobs_val = list(logprobs[:, None])
    logits.next_token_top_logprobs_idx = list(torch.tensor(tokens)[:, None])
    if not batch.forward_mode.is_decode():  # A request for no token gets those of its prompt.
        spans = zip(batch.extend_lens, batch.extend_logprob_start_lens, strict=True)
        counts = [max(0, length - start) for length, start in spans]
        logits.input_token_logprobs = torch.zeros(sum(counts))
        logits.input_top_logprobs_val = [[[0.0]] * count for count in counts]
        logits.input_top_logprobs_idx = [[[0]] * count for count in counts]


@cache
def _result_class(modules: Modules) -> Any:
    """SGLang's, but it sees the event that the scheduler gives it for that copy."""

    def set_attribute(result: Any, name: str, value: Any) -> None:
        if name == "copy_done" and value is not None:
            value.synchronize = _allowed(value, "synchronize")
        object.__setattr__(result, name, value)

    base = modules.load("managers.utils").GenerationBatchResult
    return type(base.__name__, (base,), {"__setattr__": set_attribute})


def _allowed(owner: Any, name: str) -> Callable[..., Any]:
    method = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        with unheard():
            return method(*args, **kwargs)

    return call
