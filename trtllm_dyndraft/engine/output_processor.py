"""Appends a completed step's tokens and logprobs to its requests."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from trtllm_dyndraft.engine.model_runner import ModelRunnerOutput
from trtllm_dyndraft.engine.prompt_logprobs import PromptLogprobs
from trtllm_dyndraft.engine.request import Logprob, Request
from trtllm_dyndraft.engine.scheduler import ScheduledBatch
from trtllm_dyndraft.ops.decode_step import NUM_DRAFTED, NUM_EMITTED, NUM_OUTPUT_COUNTERS


class ProcessedOutputs(NamedTuple):
    updated_requests: list[Request]
    num_emitted_tokens: int  # without those after a stop
    drafting_rows: np.ndarray  # the rows of `packed_output` whose requests were allowed to draft


def process_outputs(batch: ScheduledBatch, output: ModelRunnerOutput) -> ProcessedOutputs:
    """Update the decoding requests of `batch`, which may finish them."""
    if output.prompt_logprobs:
        _store_prompt_logprobs(output.prompt_logprobs)
    packed_output = output.packed_output.numpy()
    logprob_arrays = [tensor.numpy() for tensor in output.logprobs or ()]
    updated, drafting_indices, num_emitted = [], [], 0
    rows = zip(batch.decoding, packed_output.tolist(), strict=False)  # Padding rows come last.
    for index, ((request, allocation), row) in enumerate(rows):
        if request.allocation is not allocation:  # It finished or was preempted after the launch.
            continue
        tokens = row[NUM_OUTPUT_COUNTERS : NUM_OUTPUT_COUNTERS + row[NUM_EMITTED]]
        top_n = request.params.logprobs
        logprobs = [] if top_n is None else _build_logprobs(logprob_arrays, index, tokens, top_n)
        previous_len = len(request.token_ids)
        request.append_tokens(tokens, logprobs)
        num_emitted += len(request.token_ids) - previous_len
        updated.append(request)
        if row[NUM_DRAFTED] >= 0:
            drafting_indices.append(index)
    return ProcessedOutputs(updated, num_emitted, packed_output[drafting_indices])


def _store_prompt_logprobs(output: PromptLogprobs) -> None:
    """Write each span to its request. After a preemption, a span can repeat earlier positions."""
    arrays, tokens = [tensor.numpy() for tensor in output.logprobs], output.tokens.tolist()
    rows = slice(0, 0)
    for request, start, end in output.spans:
        rows, top_n = slice(rows.stop, rows.stop + end - start), request.params.prompt_logprobs or 0
        request.prompt_logprobs[start:end] = _build_logprobs(arrays, rows, tokens[rows], top_n)


def _build_logprobs(
    arrays: list[np.ndarray], index: int | slice, tokens: list[int], top_n: int
) -> list[dict[int, Logprob]]:
    """Return, for each token at `index` of `arrays`, its logprob and the `top_n` highest ones."""
    values, ranks = (array[index].tolist() for array in arrays[:2])  # in `NodeLogprobs` order
    top_ids, top_values = (array[index, ..., :top_n].tolist() for array in arrays[2:])
    return [
        {token: Logprob(values[i], ranks[i])}
        | {
            top_id: Logprob(value, rank)
            for rank, (top_id, value) in enumerate(zip(top_ids[i], top_values[i], strict=True), 1)
            if value > -np.inf
        }
        for i, token in enumerate(tokens)
    ]
