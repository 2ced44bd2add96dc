"""Validates a prompt and its sampling parameters, and creates the engine's requests."""

from __future__ import annotations

import functools
import logging
import math
import operator
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from trtllm_dyndraft.config.base import (
    format_suggestion,
    format_validation_error,
    validate_upstream_values,
)
from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.config.sampling import MAX_LOGPROBS, RequestError, SamplingParams
from trtllm_dyndraft.config.upstream_fields import PROMPT_KEYS, SAMPLING_PARAMS, FieldTable
from trtllm_dyndraft.engine.detokenizer import Detokenizer, find_skipped_ids
from trtllm_dyndraft.engine.request import Request
from trtllm_dyndraft.llmapi.backend import Prompt
from trtllm_dyndraft.sampling.grammar import GrammarMatcher
from trtllm_dyndraft.sampling.grammar_compiler import GrammarCompiler

logger = logging.getLogger(__name__)

MAX_SAMPLES = 4096
MAX_STOP_STRINGS = 256


def validate_sampling_params(params: SamplingParams) -> SamplingParams:
    """Return a validated copy: the caller can assign fields before and after submission."""
    if not isinstance(params, SamplingParams):
        raise RequestError(
            f"sampling_params must be a SamplingParams, not a {type(params).__name__}"
        )
    try:
        return SamplingParams.model_validate(dict(params))
    except ValidationError as error:
        raise RequestError(format_validation_error(error)) from None


def validate_request_fields(
    table: FieldTable, values: Mapping[str, Any], param: str | None = None
) -> None:
    """Warn once for each ignored key. Raise `RequestError` for an unknown or unsupported one."""
    for key in values:
        if key not in table:
            supported_keys = [name for name, entry in table.items() if entry.status == "supported"]
            suggestion = format_suggestion(str(key), supported_keys)
            raise RequestError(f"unknown key {key!r}{suggestion}", param)
    try:
        ignored_keys = validate_upstream_values(table, values)
    except ValueError as error:
        raise RequestError(str(error), param) from None
    for key in ignored_keys:
        _warn_once(f"The embedded engine ignores {key}, which cannot change the output")


@dataclass(frozen=True)
class InputProcessor:
    """Holds one engine's limits. `max_kv_len` is the longest request that fits its KV cache."""

    config: EngineConfig
    tokenizer: Any
    vocab_size: int
    eos_token_ids: frozenset[int]
    max_seq_len: int
    max_kv_len: int
    grammar_compiler: GrammarCompiler
    _skipped_ids: dict[bool, frozenset[int]] = field(default_factory=dict)

    def encode_prompt(self, prompt: Prompt, params: SamplingParams) -> list[int]:
        if isinstance(prompt, Mapping):
            validate_request_fields(PROMPT_KEYS, prompt, "prompt")
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
        if isinstance(prompt, str) and self.tokenizer is None:
            raise RequestError("with skip_tokenizer_init, a prompt must be token ids", "prompt")
        try:
            if isinstance(prompt, str):
                backend = self.tokenizer.backend_tokenizer
                # Unlike `encode`, this releases the GIL.
                (encoding,) = backend.encode_batch_fast(
                    [prompt], add_special_tokens=params.add_special_tokens
                )
                return list(encoding.ids)
            if bool not in map(type, tokens := list(prompt)):
                return list(map(operator.index, tokens))
        except (TypeError, UnicodeError):
            pass
        raise RequestError(
            f"prompt must be valid text or a list of token ids, got {prompt!r:.80}", "prompt"
        )

    def create_requests(
        self, prompt: list[int], params: SamplingParams, cache_salt: str | None
    ) -> list[Request]:
        """Return one request for each of the `n` samples, or raise `RequestError`."""
        if not isinstance(cache_salt, str | None):
            raise RequestError(f"cache_salt must be a str, not {cache_salt!r:.100}", "cache_salt")
        max_len = self._compute_max_len(len(prompt), params)
        self._validate_request(prompt, params)
        eos_ids = self.eos_token_ids if params.end_id is None else frozenset({params.end_id}) - {-1}
        stop_ids = self._collect_stop_ids(params)
        banned_ids = stop_ids | eos_ids
        end_ids = stop_ids if params.ignore_eos else banned_ids
        masked_ids = {
            token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf
        }
        if len(masked_ids.union(banned_ids if params.min_tokens else ())) >= self.vocab_size:
            raise RequestError(
                f"logit_bias masks every token of the {self.vocab_size} in the vocabulary",
                "logit_bias",
            )
        seed = secrets.randbits(63) if params.seed is None else params.seed
        needs_text = self.tokenizer is not None and (params.detokenize or params.stop)
        return [
            Request(
                params,
                prompt[:],
                len(prompt),
                max_len,
                seed,
                index,
                end_ids,
                self._create_detokenizer(prompt, params) if needs_text else None,
                banned_ids,
                self._create_grammar_matcher(params, banned_ids, len(prompt)),
                cache_salt=cache_salt,
            )
            for index in range(params.n)
        ]

    def _create_grammar_matcher(
        self, params: SamplingParams, end_ids: frozenset[int], prompt_len: int
    ) -> GrammarMatcher | None:
        if not (params.guided_decoding and params.guided_decoding.guide_names):
            return None
        if (spec := self.config.speculative_config) and spec.synthetic_acceptance_rates:
            raise RequestError(
                'guided_decoding cannot be used with rejection_sample_method="synthetic"',
                "guided_decoding",
            )
        return self.grammar_compiler.create_matcher(params.guided_decoding, end_ids, prompt_len)

    def _create_detokenizer(self, prompt: list[int], params: SamplingParams) -> Detokenizer:
        backend, skip_special = self.tokenizer.backend_tokenizer, params.skip_special_tokens
        if skip_special not in self._skipped_ids:
            ids = find_skipped_ids(backend, self.vocab_size, skip_special)
            self._skipped_ids[skip_special] = ids
        return Detokenizer(backend, params, prompt, self._skipped_ids[skip_special])

    def _collect_stop_ids(self, params: SamplingParams) -> frozenset[int]:
        # A skipped special token never appears in the text, so it is matched by id.
        skipped_ids = self._special_ids if params.skip_special_tokens else {}
        stop_ids = [skipped_ids[stop] for stop in params.stop_strings if stop in skipped_ids]
        return frozenset({*(params.stop_token_ids or ()), *stop_ids})

    @functools.cached_property
    def _special_ids(self) -> dict[str, int]:
        added = self.tokenizer.added_tokens_decoder if self.tokenizer else {}
        return {token.content: index for index, token in added.items() if token.special}

    def _compute_max_len(self, prompt_len: int, params: SamplingParams) -> int:
        if not prompt_len:
            raise RequestError("the prompt is empty", "prompt")
        if not self.config.enable_chunked_prefill and prompt_len > self.config.max_num_tokens:
            raise RequestError(
                f"the prompt's {prompt_len} tokens exceed max_num_tokens="
                f"{self.config.max_num_tokens}: increase it, or set enable_chunked_prefill",
                "prompt",
            )
        limit, name = self.max_seq_len, f"max_seq_len={self.max_seq_len}"
        if self.max_kv_len < limit:
            limit, name = self.max_kv_len, f"the KV cache's {self.max_kv_len} tokens"
        if prompt_len >= limit:
            raise RequestError(
                f"the prompt's {prompt_len} tokens leave no output capacity in {name}", "prompt"
            )
        if prompt_len + (params.max_tokens or 0) > limit:
            _warn_once(f"max_tokens is clamped where the prompt plus max_tokens exceeds {name}")
        return min(prompt_len + (params.max_tokens or limit), limit)

    def _validate_request(self, prompt: list[int], params: SamplingParams) -> None:
        ids_by_param = {
            "prompt": prompt,
            "logit_bias": params.logit_bias,
            "stop_token_ids": params.stop_token_ids,
            "end_id": None if params.end_id in (None, -1) else [params.end_id],
        }
        for name, ids in ids_by_param.items():
            for token in (min(ids), max(ids)) if ids else ():
                if not 0 <= token < self.vocab_size:
                    raise RequestError(
                        f"{name} has token id {token}, outside 0 to {self.vocab_size - 1}", name
                    )
        if params.n > MAX_SAMPLES:
            raise RequestError(f"n must be at most {MAX_SAMPLES}, got {params.n}", "n")
        if (count := len(params.stop_strings)) > MAX_STOP_STRINGS:
            raise RequestError(f"stop has {count} strings; the limit is {MAX_STOP_STRINGS}", "stop")
        if params.stop and self.tokenizer is None:
            raise RequestError("stop strings need a tokenizer: use stop_token_ids", "stop")
        spec = self.config.speculative_config
        if params.synthetic_acceptance_rates and not (spec and spec.synthetic_acceptance_rates):
            raise RequestError(
                'synthetic_acceptance_rates needs rejection_sample_method="synthetic"',
                "synthetic_acceptance_rates",
            )
        for name in ("logprobs", "prompt_logprobs"):
            if (top_n := getattr(params, name) or 0) > MAX_LOGPROBS:
                raise RequestError(
                    f"{name}={top_n} is not supported by the embedded engine: "
                    f"use at most {MAX_LOGPROBS}",
                    name,
                )
        if params.model_extra:
            validate_request_fields(SAMPLING_PARAMS, {"n": params.n, **params.model_extra})


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)
