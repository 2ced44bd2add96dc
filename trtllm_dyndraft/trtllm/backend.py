"""The backend of `LLM` that runs a `tensorrt_llm.LLM`."""

from __future__ import annotations

import dataclasses
import importlib
import math
from pathlib import Path
from typing import Any

from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.config.sampling import GuidedDecodingParams, RequestError, SamplingParams
from trtllm_dyndraft.trtllm.arguments import apply_settings
from trtllm_dyndraft.trtllm.profiles import get_gpu_name
from trtllm_dyndraft.trtllm.reporting import StatsPipe
from trtllm_dyndraft.trtllm.translate import (
    translate_args,
    translate_sampling_params,
    warn_about_ignored,
)
from trtllm_dyndraft.trtllm.versions import require_supported_version


class TrtllmBackend:
    """Results are TensorRT-LLM's own objects, and so is any attribute not defined here."""

    def __init__(self, model: str | Path, **args: Any) -> None:
        require_supported_version()
        self.config = EngineConfig.model_construct(model=model, **args)
        """The unvalidated arguments. TensorRT-LLM validates them, and has its own defaults."""
        history_length = args.pop("iter_stats_max_iterations", None)
        stats_config = EngineConfig(model=model, iter_stats_max_iterations=history_length)
        translation = translate_args(args)
        settings = translation.build_settings()
        self._warned: set[str] = set()
        self._package = importlib.import_module("tensorrt_llm")
        self._stats = StatsPipe(stats_config.iter_stats_max_iterations)
        settings.stats_files.append(self._stats.path)
        try:
            with apply_settings(settings):
                self.upstream = self._package.LLM(model=model, **translation.args)
                """The `tensorrt_llm.LLM`."""
        except BaseException:
            self._stats.close()
            raise

    @property
    def hardware(self) -> str:
        """A label for results, such as "8 x NVIDIA H200"."""
        kinds = ("tensor", "pipeline", "context")
        count = math.prod(getattr(self.upstream.args, f"{kind}_parallel_size") for kind in kinds)
        return f"{count} x {get_gpu_name() or 'unknown GPU'}"

    @property
    def tokenizer(self) -> Any:
        return self.upstream.tokenizer

    def generate(self, inputs: Any, sampling_params: Any, **kwargs: Any) -> Any:
        return self.upstream.generate(inputs, self._translate_params(sampling_params), **kwargs)

    def generate_async(self, inputs: Any, sampling_params: Any, **kwargs: Any) -> Any:
        return self.upstream.generate_async(
            inputs, self._translate_params(sampling_params), **kwargs
        )

    def get_stats(self) -> list[dict[str, Any]]:
        """Return the stats since the last call. They precede the responses, so nothing waits."""
        return self._stats.pop_stats()

    def shutdown(self) -> None:
        try:
            self.upstream.shutdown()
        finally:
            self._stats.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "upstream"), name)

    def _translate_params(self, params: Any) -> Any:
        if isinstance(params, list | tuple):
            return [self._translate_params(item) for item in params]
        if isinstance(params, SamplingParams):
            if guide := params.guided_decoding:
                params = params.model_copy(update={"guided_decoding": self._translate_guide(guide)})
            params, ignored = translate_sampling_params(params, self._package.SamplingParams)
            warn_about_ignored(set(ignored) - self._warned)
            self._warned.update(ignored)
        return params

    def _translate_guide(self, guide: GuidedDecodingParams) -> Any:
        # Without a backend, TensorRT-LLM would run the request unconstrained.
        if self.upstream.args.guided_decoding_backend is None:
            raise RequestError(
                'guided_decoding with engine="trtllm" needs '
                'LLM(guided_decoding_backend="llguidance") or "xgrammar"',
                "guided_decoding",
            )
        return self._package.llmapi.GuidedDecodingParams(**dataclasses.asdict(guide))
