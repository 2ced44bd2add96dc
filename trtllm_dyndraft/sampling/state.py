"""Writes each request's sampling parameters and token history to its slot on the device."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from trtllm_dyndraft.config.sampling import SamplingParams
from trtllm_dyndraft.ops.sampling_state import (
    COUNT_INCREMENT,
    END_TOKEN_FLAG,
    IGNORED_PROMPT_FLAG,
    MAX_LOGIT,
    SamplingState,
)
from trtllm_dyndraft.ops.transfer import copy_to_device

# Within these bounds, float32 arithmetic on clamped logits cannot overflow.
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-5, 1e6
MAX_PENALTY = 1e6


@dataclass(slots=True)
class NewRequestData:
    """A request that is assigned a slot, for the first time or after a preemption."""

    slot: int
    params: SamplingParams
    seed: int
    sample_index: int
    token_ids: list[int]  # the prompt, then the tokens emitted before a preemption
    prompt_len: int
    banned_ids: frozenset[int]  # banned until the output has `min_tokens` tokens


class SamplingStateTable:
    """Owns the `SamplingState`. Every slot starts with the default, greedy parameters."""

    def __init__(self, num_slots: int, vocab_size: int, device: torch.device) -> None:
        self._vocab_size, self._device = vocab_size, device
        default_request = NewRequestData(0, SamplingParams(), 0, 0, [], 0, frozenset())
        # [parameters, slots] each, so that `add_requests` copies once per dtype.
        self._integers, self._floats = (
            torch.tensor(values, device=device)[:, None].repeat(1, num_slots)
            for values in self._pack_params(default_request)
        )
        self.returns_processed_logprobs, *params = (*self._integers, *self._floats)
        token_history = torch.empty(num_slots, vocab_size, dtype=torch.int32, device=device)
        logit_bias = torch.empty_like(token_history, dtype=torch.float32)
        self.state = SamplingState._make([*params, token_history, logit_bias])

    def add_requests(self, requests: Sequence[NewRequestData]) -> None:
        slots = copy_to_device(np.array([request.slot for request in requests]), self._device)
        integers, floats = zip(*map(self._pack_params, requests), strict=True)
        self._integers.index_copy_(1, slots, copy_to_device(np.array(integers).T, self._device))
        self._floats.index_copy_(1, slots, copy_to_device(np.array(floats).T, self._device))
        for request in requests:
            if _has_logits_processors(request.params):
                self._write_history_and_bias(request)

    def _pack_params(self, request: NewRequestData) -> tuple[np.ndarray, np.ndarray]:
        """Return `returns_processed_logprobs`, then the scalars in `SamplingState`'s order."""
        params = request.params
        temperature, top_k, top_p, min_p = params.effective_temperature, 0, 1.0, 0.0
        if temperature < MIN_TEMPERATURE:
            temperature = 0.0
        else:
            temperature = min(temperature, MAX_TEMPERATURE)
            top_k = params.top_k if params.top_k and params.top_k < self._vocab_size else 0
            top_p, min_p = max(params.top_p or 1.0, 1e-30), params.min_p or 0.0
        seed_hash = hashlib.blake2b(b"%x %x" % (request.seed, request.sample_index), digest_size=8)
        integers = [
            params.logprobs_mode == "processed",
            int.from_bytes(seed_hash.digest(), "little", signed=True),
            len(request.token_ids),
            _has_logits_processors(params),
            min(request.prompt_len + (params.min_tokens or 0) - 1, 1 << 62),
            top_k,
        ]
        floats = [
            temperature,
            top_p,
            -temperature * math.log(min_p) if min_p else math.inf,
            _clamp(params.repetition_penalty or 1.0, 1 / MAX_PENALTY, MAX_PENALTY),
            _clamp(params.presence_penalty or 0.0, -MAX_PENALTY, MAX_PENALTY),
            _clamp(params.frequency_penalty or 0.0, -MAX_PENALTY, MAX_PENALTY),
        ]
        return np.array(integers, np.int64), np.array(floats, np.float32)

    def _write_history_and_bias(self, request: NewRequestData) -> None:
        tokens, vocab_size = np.array(request.token_ids, np.int64), self._vocab_size
        num_ignored = min(max(request.params.prompt_ignore_length or 0, 0), request.prompt_len)
        history = np.bincount(tokens[num_ignored:], minlength=vocab_size) * COUNT_INCREMENT
        history[tokens[:num_ignored]] |= IGNORED_PROMPT_FLAG
        history[[token for token in request.banned_ids if 0 <= token < vocab_size]] |= (
            END_TOKEN_FLAG
        )
        self.state.token_history[request.slot] = copy_to_device(
            history.astype(np.int32), self._device
        )

        bias_by_token, bias = request.params.logit_bias or {}, np.zeros(vocab_size, np.float32)
        # A bias of -2 * MAX_LOGIT takes any clamped logit to -MAX_LOGIT, which bans the token.
        bias[list(bias_by_token)] = np.clip(list(bias_by_token.values()), -2 * MAX_LOGIT, MAX_LOGIT)
        self.state.logit_bias[request.slot] = copy_to_device(bias, self._device)


def _has_logits_processors(params: SamplingParams) -> bool:
    return bool(
        params.logit_bias
        or params.min_tokens
        or params.presence_penalty
        or params.frequency_penalty
        or params.repetition_penalty not in (None, 1)
    )


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
