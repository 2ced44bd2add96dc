"""The backend of `LLM` for the embedded engine."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from tqdm.auto import tqdm

from trtllm_dyndraft.config.base import get_upstream_attribute
from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.config.sampling import RequestError, SamplingParams
from trtllm_dyndraft.config.speculative import AutoDraftConfig
from trtllm_dyndraft.config.upstream_fields import GENERATE_KEYWORDS, LLM_ATTRIBUTES
from trtllm_dyndraft.core.policy import DraftPolicy
from trtllm_dyndraft.engine import policy_setup
from trtllm_dyndraft.engine.builder import build_engine
from trtllm_dyndraft.engine.engine import Engine
from trtllm_dyndraft.engine.executor import Executor
from trtllm_dyndraft.engine.request import Request
from trtllm_dyndraft.llmapi.backend import IterationStats, Listener, Prompt
from trtllm_dyndraft.llmapi.input_processor import (
    InputProcessor,
    validate_request_fields,
    validate_sampling_params,
)
from trtllm_dyndraft.llmapi.outputs import RequestOutput
from trtllm_dyndraft.models.decoder import Decoder
from trtllm_dyndraft.models.tokenizer import load_tokenizer
from trtllm_dyndraft.paths import validate_output_path
from trtllm_dyndraft.sampling.grammar_compiler import GrammarCompiler

logger = logging.getLogger(__name__)

_EXTRA_KEYWORDS = {
    key: field for key, field in GENERATE_KEYWORDS.items() if field.status != "supported"
}


class _OutputPublisher:
    """The executor's output callback. A reference to the backend would prevent collection."""

    def __init__(self, max_stats: int) -> None:
        self.stats: deque[IterationStats] = deque(maxlen=max_stats)
        self.listeners: list[Listener] = []

    def __call__(self, stats: IterationStats | None, requests: list[Request]) -> None:
        if stats:
            self.stats.append(stats)
        outputs = dict.fromkeys(request.request_output for request in requests)
        for request in requests:
            request.request_output.update(request)
        for listener in tuple(self.listeners):
            try:
                listener(stats, list(outputs))
            except Exception:
                logger.exception("A listener raised an exception")


class EmbeddedBackend:
    """Takes the arguments of `EngineConfig`. `LLM` documents the public members."""

    def __init__(self, model: str | Path, **args: Any) -> None:
        self.config = config = EngineConfig(model=model, **args)
        if ignored := list(config.get_ignored_keys()):
            logger.warning("The embedded engine ignores these tuning keys: %s", ", ".join(ignored))
        if (spec := config.speculative_config) and spec.auto_config.save_profile:
            validate_output_path(spec.auto_config.save_profile)
        self._publisher = _OutputPublisher(config.iter_stats_max_iterations)
        self._executor = executor = Executor(lambda: build_engine(config), self._publisher)
        self._finalizer = weakref.finalize(self, _shutdown_executor, executor)
        self._request_ids = itertools.count(1)
        self._deferred = threading.local()
        try:
            executor.run_on_engine_thread(self._read_engine_properties)
        except BaseException:
            executor.shutdown()
            raise

    if not TYPE_CHECKING:  # Type checkers would accept misspelt attributes.

        def __getattr__(self, name: str) -> Any:
            return get_upstream_attribute(LLM_ATTRIBUTES, "LLM", name)

    def _read_engine_properties(self, engine: Engine) -> None:
        target = engine.target
        self.tokenizer = _load_configured_tokenizer(self.config)
        self.vocab_size = target.config.vocab_size
        self.max_seq_len = min(target.max_seq_len, engine.max_request_len)
        self.hardware = engine.hardware
        eos_candidates = (
            *target.config.eos_token_ids,
            getattr(self.tokenizer, "eos_token_id", None),
        )
        eos_token_ids = frozenset(token for token in eos_candidates if token is not None)
        self._input_processor = InputProcessor(
            self.config,
            self.tokenizer,
            self.vocab_size,
            eos_token_ids,
            target.max_seq_len,
            engine.max_request_len,
            GrammarCompiler(self.tokenizer, self.vocab_size, eos_token_ids),
        )

    def generate(
        self,
        inputs: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        *,
        cache_salt: str | Sequence[str | None] | None = None,
        **kwargs: Any,
    ) -> Any:
        if self._executor.is_engine_thread or self._is_paused:
            raise RuntimeError(
                "generate() would deadlock: it was called on the engine thread or inside "
                "llm.paused(). Call generate_async() instead."
            )
        for key, value in kwargs.items():
            for item in value if isinstance(value, list | tuple) else [value]:  # one per prompt
                validate_request_fields(_EXTRA_KEYWORDS, {key: item})
        inputs = inputs.tolist() if hasattr(inputs, "tolist") else inputs  # an array or a tensor
        if isinstance(inputs, str | Mapping) or (inputs and isinstance(inputs[0], Integral)):
            if isinstance(cache_salt, list | tuple):
                (cache_salt,) = _broadcast_argument("cache_salt", cache_salt, 1)
            output = self.generate_async(
                cast(Prompt, inputs), cast(Any, sampling_params), cache_salt=cast(Any, cache_salt)
            )
            try:
                return output.result()
            finally:
                output.abort()  # No effect unless the wait was interrupted.
        all_params = _broadcast_argument("sampling_params", sampling_params, len(inputs))
        cache_salts = _broadcast_argument("cache_salt", cache_salt, len(inputs))
        outputs: list[RequestOutput] = []
        try:
            with self.paused():
                for prompt, params, salt in zip(inputs, all_params, cache_salts, strict=True):
                    outputs.append(self._submit_or_create_error_output(prompt, params, salt))
            for output in tqdm(outputs, "Generating", unit="request", disable=not use_tqdm):
                output.wait()
        finally:
            for output in outputs:
                if not output.finished:
                    output.abort()
        if self.failure:
            raise RuntimeError(f"the engine has failed: {self.failure!r}") from self.failure
        for index, output in enumerate(outputs):
            if output.error:
                logger.warning("Prompt %d failed: %s", index, output.error)
        return outputs

    def generate_async(
        self,
        inputs: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        streaming: bool = False,
        cache_salt: str | None = None,
        **kwargs: Any,
    ) -> RequestOutput:
        validate_request_fields(_EXTRA_KEYWORDS, kwargs)
        params = validate_sampling_params(sampling_params or SamplingParams())
        token_ids = self._input_processor.encode_prompt(inputs, params)
        requests = self._input_processor.create_requests(token_ids, params, cache_salt)
        output = self._create_output(inputs, token_ids, params)
        output.streaming = streaming
        for request in requests:
            request.request_output = output
        output.abort_callback = lambda: self._executor.abort_requests(requests)
        with self.paused():
            self._deferred.requests += requests
        return output

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        if self._is_paused:
            yield
            return
        self._deferred.requests = []
        try:
            yield
        finally:
            requests, self._deferred.requests = self._deferred.requests, None
            self._executor.submit_requests(requests)

    def get_stats(self) -> list[IterationStats]:
        stats = []
        with contextlib.suppress(IndexError):  # Another thread may pop concurrently.
            for _ in range(len(self._publisher.stats)):
                stats.append(self._publisher.stats.popleft())
        return stats

    def add_listener(self, listener: Listener) -> None:
        self._publisher.listeners.append(listener)

    def remove_listener(self, listener: Listener) -> None:
        self._publisher.listeners.remove(listener)

    @property
    def policy(self) -> DraftPolicy:
        return self._executor.run_on_engine_thread(lambda engine: engine.policy)

    def set_draft_policy(
        self,
        draft_len_schedule: int | Mapping[int, int] | str | DraftPolicy,
        auto_config: AutoDraftConfig | None = None,
    ) -> None:
        self._executor.run_on_engine_thread(
            lambda engine: policy_setup.install_policy(
                engine, self.config, draft_len_schedule, auto_config
            )
        )

    def reset_prefix_cache(self) -> None:
        self._executor.run_on_engine_thread(Engine.reset_prefix_cache)

    @property
    def target_model(self) -> Decoder:
        return self._executor.run_on_engine_thread(lambda engine: engine.target)

    @property
    def failure(self) -> BaseException | None:
        return self._executor.failure

    def shutdown(self) -> None:
        self._finalizer()

    @property
    def _is_paused(self) -> bool:
        return getattr(self._deferred, "requests", None) is not None

    def _submit_or_create_error_output(
        self, prompt: Any, params: SamplingParams | None, cache_salt: str | None
    ) -> RequestOutput:
        try:
            return self.generate_async(prompt, params, cache_salt=cache_salt)
        except RequestError as error:
            output = self._create_output(prompt, [], SamplingParams())
            output.set_error(str(error))
            return output

    def _create_output(
        self, prompt: Prompt, token_ids: list[int], params: SamplingParams
    ) -> RequestOutput:
        text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
        return RequestOutput(
            next(self._request_ids), text if isinstance(text, str) else None, token_ids, params
        )


def _broadcast_argument(name: str, value: Any, num_prompts: int) -> Sequence[Any]:
    """Return one value for each prompt, from a single `value` or from a sequence of them."""
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        return [value] * num_prompts
    if len(value) != num_prompts:
        raise ValueError(f"got {len(value)} {name} for {num_prompts} prompts")
    return value


def _load_configured_tokenizer(config: EngineConfig) -> Any:
    if config.skip_tokenizer_init:
        return None
    if not config.tokenizer:
        return load_tokenizer(config.model, config.tokenizer_revision or config.revision)
    return load_tokenizer(config.tokenizer, config.tokenizer_revision)


def _shutdown_executor(executor: Executor) -> None:
    try:
        if executor.is_open:
            executor.run_on_engine_thread(policy_setup.save_profile)
    finally:
        executor.shutdown()
