"""Compiles `GuidedDecodingParams` with llguidance, within limits on size, time and stack."""

from __future__ import annotations

import functools
import json
import threading
from concurrent.futures import Future
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from llguidance.hf import from_tokenizer

from trtllm_dyndraft.config.base import format_unsupported
from trtllm_dyndraft.config.sampling import GuidedDecodingParams, RequestError
from trtllm_dyndraft.sampling.grammar import GrammarMatcher, format_grammar_error

MAX_GUIDE_LENGTH = 1 << 18  # in characters
COMPILE_TIMEOUT_S = 5.0
MAX_COMPILE_THREADS = 8  # A thread that timed out counts until it ends.
_SEMAPHORE_TIMEOUT_S = 0.25  # A burst of fast compilations waits instead of failing.
# Earley items per mask. With llguidance's default, an ambiguous grammar stalls the whole batch.
_PARSER_LIMITS = LLParserLimits(step_max_items=10_000)
_NUM_CACHED_GRAMMARS = 128
# llguidance recurses once per nested rule or $ref, and a stack overflow would end the process.
# This is address space: it holds the deepest guide of MAX_GUIDE_LENGTH.
_COMPILE_STACK_BYTES = 1 << 30
_stack_size_lock = threading.Lock()  # `threading.stack_size` is global to the process.
_compile_semaphore = threading.BoundedSemaphore(MAX_COMPILE_THREADS)


class GrammarCompiler:
    """Any thread may use it. Compilation releases the GIL, so the engine keeps running."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        """Index the vocabulary now: that holds the GIL, and would stall running requests."""
        self._tokenizer: LLTokenizer | None = None
        self._tokenizer_error = "it needs a tokenizer, and a model with an end-of-sequence token"
        if tokenizer is not None and eos_token_ids:
            try:
                self._tokenizer = from_tokenizer(tokenizer, vocab_size, min(eos_token_ids))
            except ValueError as error:
                self._tokenizer_error = f"llguidance cannot use this tokenizer: {error}"
        self._compile_guide = functools.lru_cache(_NUM_CACHED_GRAMMARS)(_compile_with_timeout)

    def create_matcher(
        self, params: GuidedDecodingParams, end_ids: frozenset[int], prompt_len: int
    ) -> GrammarMatcher:
        """Return a matcher for one sequence, or raise `RequestError`."""
        try:
            if self._tokenizer is None:
                raise ValueError(self._tokenizer_error)
            if not end_ids:
                raise ValueError("with end_id=-1, it needs stop_token_ids to end the output")
            matcher = self._compile_guide(self._tokenizer, *_serialize_guide(params))
        except (ValueError, TypeError, RecursionError) as error:
            message = f"guided_decoding.{params.guide_names[0]}: {format_grammar_error(str(error))}"
            raise RequestError(message, "guided_decoding") from None
        return GrammarMatcher(matcher.deep_copy(), self._tokenizer, end_ids, prompt_len)


def _serialize_guide(params: GuidedDecodingParams) -> tuple[str, str]:
    """Return the format and the text for `llguidance.grammar_from`."""
    (name,) = params.guide_names
    if name == "structural_tag":
        raise ValueError(format_unsupported("structural_tag", "grammar"))
    guide = getattr(params, name)
    if name == "json_object":
        name, guide = "json", {"type": "object"}
    text = guide if isinstance(guide, str) else json.dumps(guide, ensure_ascii=False)
    if len(text) > MAX_GUIDE_LENGTH:
        raise ValueError(f"it has {len(text)} characters; the limit is {MAX_GUIDE_LENGTH}")
    return name, text


def _compile_with_timeout(tokenizer: LLTokenizer, guide_format: Any, text: str) -> LLMatcher:
    """Compile on a new thread. After a timeout, that thread's result is discarded."""
    semaphore = _compile_semaphore
    if not semaphore.acquire(timeout=_SEMAPHORE_TIMEOUT_S):
        raise ValueError(f"all {MAX_COMPILE_THREADS} compilation threads are in use: retry later")
    future: Future[LLMatcher] = Future()

    def compile_guide() -> None:
        try:
            future.set_result(_compile_matcher(tokenizer, grammar_from(guide_format, text)))
        except BaseException as error:  # A Rust panic is not an `Exception`.
            future.set_exception(ValueError(str(error)))
        finally:
            semaphore.release()

    with _stack_size_lock:
        previous_size = threading.stack_size(_COMPILE_STACK_BYTES)
        try:
            threading.Thread(target=compile_guide, name="grammar_compiler", daemon=True).start()
        except RuntimeError:  # The thread did not start.
            semaphore.release()
            raise
        finally:
            threading.stack_size(previous_size)
    try:
        return future.result(COMPILE_TIMEOUT_S)
    except TimeoutError:
        raise ValueError(f"it did not compile within {COMPILE_TIMEOUT_S} s: simplify it") from None


def _compile_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Also try a first token and a rollback, so that their errors precede the request."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_PARSER_LIMITS)
    logit_bias = matcher.compute_logit_bias()
    probe = matcher.deep_copy()
    if not probe.is_stopped():
        probe.rollback(probe.try_consume_tokens([len(logit_bias.rstrip(b"\0")) - 1]))
    if probe.is_error():
        raise ValueError(probe.get_error())
    return matcher
