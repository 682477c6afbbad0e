"""What the tokenizer sends to SGLang's scheduler, and what comes back."""

import re
from array import array
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any

import numpy as np

from kvcheck.protocol.scheduler import Request
from kvcheck.targets.sglang.scheduler.modules import Modules
from kvoracle import Geometry
from kvoracle.scheduler.commands import Delivery, EndOfSequence, Extra, Turn
from kvoracle.scheduler.observed import Ending, Output
from kvoracle.tokens import spell

_END_OF_NAME = "/"  # An abort goes by prefix, so that of `a` would end `a1` too.
_FAILURE = re.compile("(transfer|handshake) failed")
_ENDINGS = {"length": Ending.LENGTH, "stop": Ending.STOP}


def rid_of(name: str) -> str:
    return name + _END_OF_NAME


def name_of(rid: str) -> str:
    return rid.removesuffix(_END_OF_NAME)


def generate(modules: Modules, request: Request, geometry: Geometry, **more: object) -> Any:
    options = request.options
    sampling = modules.load("sampling.sampling_params").SamplingParams(
        max_new_tokens=options.new,
        temperature=0.0,
        stop_token_ids=None if request.stop_token is None else [request.stop_token],
        ignore_eos=options.eos is EndOfSequence.IGNORED,
    )
    sampling.normalize(None)
    tokens, session = request.prompt, None
    if isinstance(options, Turn):  # SGLang has the rest.
        tokens, session = spell(options.prompt), modules.messages.SessionParams(id=options.session)
    return modules.messages.TokenizedGenerateReqInput(
        rid=rid_of(request.name),
        input_ids=array("q", list(tokens)),
        session_params=session,
        sampling_params=sampling,
        stream=options.output is Delivery.STREAMED,
        priority=options.priority if geometry.priority else None,
        return_logprob=options.extra is Extra.LOGPROBS,
        return_hidden_states=options.extra is Extra.HIDDEN_STATES,
        logprob_start_len=-1,
        top_logprobs_num=int(options.extra is Extra.LOGPROBS),
        **dict.fromkeys(("input_text", "input_embeds", "mm_inputs")),
        **dict.fromkeys(("token_type_ids", "token_ids_logprob")),
        **more,
    )


def outputs_in(modules: Modules, message: Any) -> Iterator[Output]:
    if isinstance(message, modules.messages.AbortReq):
        yield Output(name_of(message.rid), (), _ending(message.finished_reason or {}))
    elif isinstance(message, modules.messages.BatchTokenIDOutput):
        for index, (rid, reason) in enumerate(
            zip(message.rids, message.finished_reasons, strict=False)
        ):
            if hasattr(message, "output_ids_flat"):
                start, stop = message.output_ids_offsets[index : index + 2]
                tokens = message.output_ids_flat[start:stop]
            else:
                tokens = message.output_ids[index]
            yield Output(
                name_of(rid), list(tokens), reason and _ending(reason), _extras(message, index)
            )


def _extras(message: Any, index: int) -> list[int]:
    if message.output_token_logprobs_val and (logprobs := message.output_token_logprobs_val[index]):
        return [-round(logprob or 0) for logprob in logprobs]
    # Each output repeats all hidden states. A prefill's entry has one for each of its positions.
    states = message.output_hidden_states and message.output_hidden_states[index]
    if not states or not message.finished_reasons[index]:
        return []
    return [round(np.ravel(state or 0)[-1]) for state in states]


def _ending(reason: Mapping[str, Any]) -> Ending:
    """SGLang calls each early end an abort. One of its own has a status for the client.

    A decode server gives up on a request whose prefix it cannot restore from its host tier.
    """
    if reason.get("type") in _ENDINGS:
        return _ENDINGS[reason["type"]]
    if (status := reason.get("status_code")) is None:
        return Ending.ABORTED
    if status == HTTPStatus.INTERNAL_SERVER_ERROR and _FAILURE.search(reason["message"]):
        return Ending.SHED if "restore failed" in reason["message"] else Ending.FAILED
    return Ending.SHED if status == HTTPStatus.SERVICE_UNAVAILABLE else Ending.NO_ROOM
