"""Adapts TensorRT-LLM's validated arguments in the user's process, before any model loads."""

from __future__ import annotations

import functools
import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import wrapt

from trtllm_dyndraft.config.schedule import Schedule, get_draft_len_for_batch_size
from trtllm_dyndraft.config.speculative import AutoDraftConfig
from trtllm_dyndraft.core.auto.profile import Profile
from trtllm_dyndraft.paths import validate_output_path
from trtllm_dyndraft.trtllm.hooks import install_hooks
from trtllm_dyndraft.trtllm.modes import validate_mode
from trtllm_dyndraft.trtllm.profiles import build_profile_identity
from trtllm_dyndraft.trtllm.settings import ENV_OVERRIDES_KEY, ExtensionSettings

logger = logging.getLogger(__name__)

_CREATOR_MODULE = "tensorrt_llm._torch.pyexecutor.py_executor_creator"
_current_settings: ContextVar[ExtensionSettings | None] = ContextVar("settings", default=None)


class SerializedSettings(str):
    """Settings as JSON, which install the hooks in the process that unpickles them.

    Ranks that mpirun or Slurm started do not inherit this process's environment.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_settings, (str(self),)


def restore_settings(text: str) -> SerializedSettings:
    # A worker applies `env_overrides` before it imports the executor, so do not import it here.
    wrapt.register_post_import_hook(lambda module: install_hooks(), _CREATOR_MODULE)
    return SerializedSettings(text)


@contextmanager
def apply_settings(settings: ExtensionSettings) -> Iterator[None]:
    """Apply `settings` to every `tensorrt_llm.LLM` that is built inside the block."""
    install_hooks()
    install_args_hook(importlib.import_module("tensorrt_llm.llmapi.llm_args"))
    token = _current_settings.set(settings)
    try:
        yield
    finally:
        _current_settings.reset(token)


@functools.cache
def install_args_hook(args_module: ModuleType) -> None:
    """Wrap `TorchLlmArgs.__init__`. Without settings, the wrapper changes nothing."""
    original = args_module.TorchLlmArgs.__init__

    @functools.wraps(original)
    def __init__(llm_args: Any, /, **fields: Any) -> None:
        requested = _current_settings.get() or ExtensionSettings.from_environment()
        if requested:
            install_hooks()
        original(llm_args, **fields)
        # TensorRT-LLM's configs reject unknown keys, and a worker rebuilds them from a dump to
        # apply a model's defaults. A string in `env_overrides` survives both.
        settings = ExtensionSettings.from_llm_args(llm_args)
        if settings := settings or (requested and _adapt_args(llm_args, requested)):
            text = SerializedSettings(settings.model_dump_json())
            llm_args.env_overrides = {**(llm_args.env_overrides or {}), ENV_OVERRIDES_KEY: text}

    args_module.TorchLlmArgs.__init__ = __init__


def _adapt_args(llm_args: Any, settings: ExtensionSettings) -> ExtensionSettings:
    """Change `llm_args` in place to fit `settings`, and return the settings for the workers."""
    spec_config, auto, schedule, identity = llm_args.speculative_config, settings.auto, None, {}
    if auto and spec_config is None:
        logger.warning("There is no speculative_config, so auto has no draft length to choose")
        auto = None
    if spec_config and validate_mode(llm_args, is_auto=bool(auto)):
        schedule = spec_config.draft_len_schedule
        # With auto, this schedule only turns on TensorRT-LLM's code for a changing length.
        max_schedule = {llm_args.max_batch_size: spec_config.max_draft_len}
        # TensorRT-LLM fails to rebuild a config that has both `max_concurrency` and a schedule.
        llm_args.speculative_config = spec_config.model_copy(
            update={
                "draft_len_schedule": max_schedule if auto else schedule,
                "max_concurrency": None,
            }
        )
        schedule = schedule or max_schedule
        _warn_about_length_zero(schedule, llm_args.max_batch_size)
    if auto:
        if auto.load_profile or auto.save_profile:
            identity = build_profile_identity(llm_args)
        auto = _validate_auto_config(auto, spec_config.max_draft_len, identity)
        if graph_config := llm_args.cuda_graph_config:
            llm_args.cuda_graph_config = graph_config.model_copy(update={"enable_padding": True})
    stats_files = [validate_output_path(path) for path in settings.stats_files]
    return ExtensionSettings(
        auto=auto, schedule=schedule, identity=identity, stats_files=stats_files
    )


def _validate_auto_config(
    auto: AutoDraftConfig, max_draft_len: int, identity: dict[str, str]
) -> AutoDraftConfig:
    """Return `auto` with absolute paths, since a worker's working directory may differ."""
    if auto.min_draft_len > max_draft_len:
        raise ValueError(
            f"min_draft_len={auto.min_draft_len} is above max_draft_len={max_draft_len}: lower it"
        )
    if auto.load_profile:
        Profile.load(auto.load_profile, identity)
    return auto.model_copy(
        update={
            "load_profile": auto.load_profile and auto.load_profile.absolute(),
            "save_profile": auto.save_profile and validate_output_path(auto.save_profile),
        }
    )


def _warn_about_length_zero(schedule: Schedule, max_batch_size: int) -> None:
    sizes = range(1, max_batch_size + 1)
    if first_size := next((s for s in sizes if not get_draft_len_for_batch_size(schedule, s)), 0):
        nonzero_schedule = {bound: max(draft_len, 1) for bound, draft_len in schedule.items()}
        if max(schedule) < max_batch_size:
            nonzero_schedule[max_batch_size] = 1
        logger.warning(
            "The draft length reaches 0 at batch size %d. The output is unaffected, but "
            "TensorRT-LLM writes no draft KV at length 0, so a request that runs at it loses most "
            "of its acceptance until it ends. draft_len_schedule=%s avoids that.",
            first_size,
            nonzero_schedule,
        )
