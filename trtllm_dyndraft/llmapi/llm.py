"""`LLM`: the Python API of both engines."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast, overload

from trtllm_dyndraft.llmapi.backend import (
    CAPABILITIES,
    Backend,
    BackendCapabilities,
    EngineName,
    IterationStats,
    Listener,
    Prompt,
)
from trtllm_dyndraft.trtllm.versions import get_supported_version

if TYPE_CHECKING:
    from trtllm_dyndraft.config.engine import EngineConfig
    from trtllm_dyndraft.config.sampling import SamplingParams
    from trtllm_dyndraft.config.speculative import AutoDraftConfig
    from trtllm_dyndraft.core.policy import DraftPolicy
    from trtllm_dyndraft.llmapi.embedded import EmbeddedBackend
    from trtllm_dyndraft.llmapi.outputs import RequestOutput
    from trtllm_dyndraft.models.decoder import Decoder

logger = logging.getLogger(__name__)

STATS_POLL_INTERVAL_S = 0.02


def choose_engine(name: str, llm_args: Mapping[str, Any] | None = None) -> EngineName:
    """Resolve "auto" to TensorRT-LLM if it is installed and supports `llm_args`."""
    if name in CAPABILITIES:
        return cast(EngineName, name)
    if name != "auto":
        raise ValueError(f'engine must be "auto", "trtllm" or "embedded", not {name!r}')
    if version := get_supported_version():
        from trtllm_dyndraft.trtllm.translate import translate_args

        if unsupported := translate_args(llm_args or {}).unsupported:
            logger.warning("Using the embedded engine: TensorRT-LLM lacks %s", unsupported[0])
            return "embedded"
        logger.info("Using the trtllm engine: TensorRT-LLM %s is installed", version)
        return "trtllm"
    logger.info("Using the embedded engine: no supported TensorRT-LLM is installed")
    return "embedded"


def get_capabilities(engine: str) -> BackendCapabilities:
    """Return what `LLM(engine=engine)` would support, without loading a model."""
    return CAPABILITIES[choose_engine(engine)]


class _EmbeddedMethod:
    """A method that checks the engine on attribute access, so that `hasattr` is valid."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, llm: LLM | None, owner: type) -> Any:
        if llm is not None:
            llm._require_embedded(self._method.__name__)
        return self._method.__get__(llm, owner)


def _embedded_only[F: Callable[..., Any]](method: F) -> F:
    return cast(F, _EmbeddedMethod(method))


class LLM:
    """A language model. It takes TensorRT-LLM's arguments, and any thread may call its methods.

    A member that the selected engine lacks raises `AttributeError`: see `capabilities`.
    With `engine="trtllm"`, results and attributes not defined here are TensorRT-LLM's own.
    """

    def __init__(
        self, model: str | Path, tokenizer: Any = None, *, engine: str = "auto", **args: Any
    ) -> None:
        self.engine = choose_engine(engine, args)
        self.capabilities = CAPABILITIES[self.engine]
        if tokenizer is not None:
            args["tokenizer"] = tokenizer
        if self.engine == "trtllm":
            from trtllm_dyndraft.trtllm.backend import TrtllmBackend

            self._backend: Backend = TrtllmBackend(model, **args)
        else:
            from trtllm_dyndraft.llmapi.embedded import EmbeddedBackend

            self._backend = EmbeddedBackend(model, **args)

    @property
    def config(self) -> EngineConfig:
        return self._backend.config

    @property
    def tokenizer(self) -> Any:
        """The tokenizer, or None under `skip_tokenizer_init`."""
        return self._backend.tokenizer

    @property
    def hardware(self) -> str:
        """A label for benchmark results, such as "8 x NVIDIA H200"."""
        return self._backend.hardware

    @property
    def vocab_size(self) -> int | None:
        """The number of token ids that the model accepts, or None if the engine does not say."""
        return getattr(self._backend, "vocab_size", None)

    @overload
    def generate(  # type: ignore[overload-overlap]  # A str is also a Sequence[Prompt].
        self,
        inputs: Prompt,
        sampling_params: SamplingParams | None = None,
        use_tqdm: bool = True,
        **kwargs: Any,
    ) -> RequestOutput: ...

    @overload
    def generate(
        self,
        inputs: Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        **kwargs: Any,
    ) -> list[RequestOutput]: ...

    def generate(
        self, inputs: Any, sampling_params: Any = None, use_tqdm: bool = True, **kwargs: Any
    ) -> RequestOutput | list[RequestOutput]:
        """Complete one prompt or a list of prompts, and block until all have finished.

        On the embedded engine, a single prompt that fails raises `RequestError`. In a list, its
        output has `error` set, and the other prompts are unaffected.
        """
        return self._backend.generate(inputs, sampling_params, use_tqdm=use_tqdm, **kwargs)

    def generate_async(
        self,
        inputs: Prompt,
        sampling_params: SamplingParams | None = None,
        streaming: bool = False,
        **kwargs: Any,
    ) -> RequestOutput:
        """Submit one request and return its output without blocking."""
        return self._backend.generate_async(inputs, sampling_params, streaming=streaming, **kwargs)

    def get_stats(self, timeout: float | None = None) -> list[IterationStats]:
        """Return the stats of the iterations since the last call.

        `timeout` has no effect, because an iteration's stats are available before its tokens.
        """
        return self._backend.get_stats()

    async def get_stats_async(self, timeout: float | None = 2) -> AsyncIterator[IterationStats]:
        """Yield each iteration's stats until none arrives for `timeout` seconds (None: forever)."""
        idle_since = time.monotonic()
        while True:
            for stats in self.get_stats():
                yield stats
                idle_since = time.monotonic()
            if timeout is not None and time.monotonic() - idle_since >= timeout:
                return
            await asyncio.sleep(STATS_POLL_INTERVAL_S)

    def shutdown(self) -> None:
        """Cancel unfinished requests and free the device."""
        self._backend.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    # Only on the trtllm engine.

    @property
    def upstream(self) -> Any:
        """The underlying `tensorrt_llm.LLM`."""
        return self._require_backend("trtllm", "upstream").upstream

    # Only on the embedded engine.

    @_embedded_only
    def paused(self) -> AbstractContextManager[None]:
        """Defer the requests that this thread submits in the block, so that they start together."""
        return self._require_embedded("paused").paused()

    @_embedded_only
    def add_listener(self, listener: Listener) -> None:
        """Call `listener(stats, updated_outputs)` on the engine thread after each iteration."""
        self._require_embedded("add_listener").add_listener(listener)

    @_embedded_only
    def remove_listener(self, listener: Listener) -> None:
        self._require_embedded("remove_listener").remove_listener(listener)

    @property
    def policy(self) -> DraftPolicy:
        """The draft policy in use."""
        return self._require_embedded("policy").policy

    @_embedded_only
    def set_draft_policy(
        self,
        draft_len_schedule: int | Mapping[int, int] | str | DraftPolicy,
        auto_config: AutoDraftConfig | None = None,
    ) -> None:
        """Switch an idle engine to a fixed length, a schedule, "auto", or a custom policy."""
        self._require_embedded("set_draft_policy").set_draft_policy(draft_len_schedule, auto_config)

    @_embedded_only
    def reset_prefix_cache(self) -> None:
        """Forget all cached prefixes. `set_draft_policy` also does this."""
        self._require_embedded("reset_prefix_cache").reset_prefix_cache()

    @property
    def max_seq_len(self) -> int:
        """The limit on a request's prompt plus output tokens, from the model and the KV cache."""
        return self._require_embedded("max_seq_len").max_seq_len

    @property
    def target_model(self) -> Decoder:
        """The loaded target model. The engine thread uses it whenever a request is running."""
        return self._require_embedded("target_model").target_model

    @property
    def failure(self) -> BaseException | None:
        """The exception that stopped the engine, if any."""
        return self._require_embedded("failure").failure

    def _require_embedded(self, member: str) -> EmbeddedBackend:
        return self._require_backend("embedded", member)

    def _require_backend(self, engine: EngineName, member: str) -> Any:
        if self.engine != engine:
            raise AttributeError(
                f"LLM.{member} needs engine={engine!r}, but this LLM has engine={self.engine!r}"
            )
        return self._backend

    if not TYPE_CHECKING:  # Type checkers would accept misspelt attributes.

        def __getattr__(self, name: str) -> Any:
            """Let the backend resolve the remaining attributes of `tensorrt_llm.LLM`."""
            if hasattr(LLM, name):  # Python calls this after a property's AttributeError: raise it.
                return object.__getattribute__(self, name)
            return getattr(object.__getattribute__(self, "_backend"), name)
