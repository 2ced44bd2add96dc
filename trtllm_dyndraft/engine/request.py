"""The host's state of one sequence: its tokens and its stop conditions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from trtllm_dyndraft.config.sampling import SamplingParams
from trtllm_dyndraft.engine.detokenizer import Detokenizer
from trtllm_dyndraft.sampling.grammar import GrammarMatcher

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Logprob(NamedTuple):
    logprob: float
    rank: int


@dataclass(slots=True, eq=False)
class RequestAllocation:
    """The scheduler's state of a running request. After a preemption it gets a new one."""

    slot: int
    num_unprefilled: int  # Prefill covers all tokens but the last, which is the first root.
    prefill_end: int = 0  # the position of the first root
    num_inflight_tokens: int = 0  # the maximum number of tokens that steps in flight can emit
    has_decoded: bool = False


@dataclass(slots=True, eq=False)
class Request:
    params: SamplingParams
    token_ids: list[int]  # the prompt, then the output
    prompt_len: int
    max_len: int  # of `token_ids`
    seed: int
    sample_index: int  # among the `params.n` samples of one prompt
    end_ids: frozenset[int]
    detokenizer: Detokenizer | None = None
    banned_ids: frozenset[int] = frozenset()  # until min_tokens: end_ids, and an ignored EOS
    grammar_matcher: GrammarMatcher | None = None
    cache_salt: str | None = None
    request_output: Any = None  # for the submitter's use; the engine never reads it
    allocation: RequestAllocation | None = None  # None unless it is running
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)  # the prefix cache's, computed on demand
    cached_tokens: int | None = None  # the length of the prefix cache hit at its first admission
    num_steps: int = 0
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    error: str | None = None

    @property
    def num_remaining_tokens(self) -> int:
        """The number of tokens that it can still emit."""
        return self.max_len - len(self.token_ids)

    @property
    def needs_prompt_logprobs(self) -> bool:
        """True until the first output token, which the last entry of `prompt_logprobs` scores."""
        return self.params.prompt_logprobs is not None and not self.num_steps

    def append_tokens(self, tokens: list[int], logprobs: list[dict[int, Logprob]]) -> None:
        """Append one step's tokens, up to the first that stops the request. -1 marks NaN logits."""
        self.num_steps += 1
        self.logprobs += logprobs
        if self.grammar_matcher:
            self.grammar_matcher.accept_tokens(len(self.token_ids), tokens)
        is_plain = self.detokenizer is None and self.grammar_matcher is None
        if is_plain and tokens[-1] >= 0 and self.end_ids.isdisjoint(tokens):
            self.token_ids += tokens
        else:
            for token in tokens:
                self._append_token(token)
                if self.finish_reason:
                    del self.logprobs[len(self.token_ids) - self.prompt_len :]
                    return
        if not self.num_remaining_tokens:
            self.mark_finished("length")

    def mark_finished(self, reason: FinishReason, error: str | None = None) -> None:
        if self.detokenizer and (stop := self.detokenizer.flush_text(may_stop=reason == "length")):
            reason, self.stop_reason = "stop", stop
        self.finish_reason, self.error = reason, error

    def _append_token(self, token: int) -> None:
        params = self.params
        if token < 0:
            position = len(self.token_ids)
            self.mark_finished("error", f"the model's logits at position {position} contain NaN")
            return
        if self.grammar_matcher and len(self.token_ids) >= self.grammar_matcher.position:
            self.mark_finished("error", self.grammar_matcher.error)
            return
        if token in self.end_ids and token in (params.stop_token_ids or ()):
            self.stop_reason = token
            if not params.include_stop_str_in_output:
                self.mark_finished("stop")
                return
        self.token_ids.append(token)
        if self.detokenizer:
            may_stop = len(self.token_ids) - self.prompt_len >= (params.min_tokens or 0)
            self.stop_reason = self.detokenizer.decode_token(token, may_stop) or self.stop_reason
        if token in self.end_ids or self.stop_reason is not None:
            self.mark_finished("stop")
