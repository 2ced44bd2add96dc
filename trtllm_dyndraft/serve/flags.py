"""Applies trtllm-serve's command-line flags to the arguments from its YAML file."""

from __future__ import annotations

import copy
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from trtllm_dyndraft.config.base import format_suggestion
from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.config.yaml_loader import parse_yaml

logger = logging.getLogger(__name__)

_ARGUMENT_PATHS = {key: key for key in EngineConfig.get_known_keys() if key != "model"} | {
    "cp_size": "context_parallel_size",
    "ep_size": "moe_expert_parallel_size",
    "free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "hf_revision": "revision",
    "kv_cache_dtype": "kv_cache_config.dtype",
    "kv_cache_free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "pp_size": "pipeline_parallel_size",
    "tp_size": "tensor_parallel_size",
}
"""The argument of `LLM` that each flag sets."""
_TEXT_PATHS = ("revision", "tokenizer")
_BOOLEAN_FLAGS = re.compile(
    "(enable|disable|skip)_.*|float64_noise|print_iter_log|return_perf_metrics|trust_remote_code"
)
"""Flags that mean true without a value. For the others, true would pass as the number 1."""
_IGNORED_FLAGS = (
    "no_telemetry",
    "num_input_processor_workers",
    "num_media_load_workers",
    "telemetry",
)
"""Flags of trtllm-serve's own front end that do not affect responses."""


def apply_flags(
    llm_args: dict[str, Any], flags: Sequence[str], other_flags: Collection[str] = ()
) -> dict[str, Any]:
    """Return `llm_args` with the flags applied, `--set PATH=VALUE` last.

    `other_flags` are the names that the command reads itself, to suggest after a typo.
    """
    llm_args, overrides, ignored = copy.deepcopy(llm_args), [], []
    for name, value in _parse_flags(flags):
        if name == "set":
            path, is_assignment, value = (value or "").partition("=")
            if not is_assignment:
                raise ValueError("--set takes PATH=VALUE, as in --set max_batch_size=8")
            overrides.append((path, value))
        elif name in _ARGUMENT_PATHS:
            if value is None and not _BOOLEAN_FLAGS.fullmatch(name):
                raise ValueError(f"--{name} needs a value")
            _set_argument(llm_args, _ARGUMENT_PATHS[name], "true" if value is None else value)
        elif name in _IGNORED_FLAGS:
            ignored.append(f"--{name}")
        else:
            supported = [key for key, path in _ARGUMENT_PATHS.items() if _is_supported(path)]
            suggestion = format_suggestion(name, [*supported, *other_flags]).replace(" '", " '--")
            raise ValueError(f"--{name} is not supported by the embedded engine{suggestion}")
    for path, value in overrides:
        _set_argument(llm_args, path, value)
    if ignored:
        logger.warning("The embedded engine ignores %s", ", ".join(ignored))
    return llm_args


def _is_supported(path: str) -> bool:
    return path.partition(".")[0] in EngineConfig.model_fields


def _parse_flags(flags: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Yield the name and value of each `--name value`, `--name=value` or bare `--name`."""
    argv = list(flags)
    while argv:
        argument = argv.pop(0)
        if not argument.startswith("--"):
            raise ValueError(f"expected a flag, not {argument!r}")
        name, has_value, value = argument[2:].partition("=")
        if not has_value and argv and not argv[0].startswith("--"):
            has_value, value = " ", argv.pop(0)
        yield name.replace("-", "_"), value if has_value else None


def _set_argument(llm_args: dict[str, Any], path: str, text: str) -> None:
    *parents, key = path.split(".")
    section = llm_args
    for parent in parents:
        if section.get(parent) is None:
            section[parent] = {}
        section = section[parent]
        if not isinstance(section, dict):
            raise ValueError(f"cannot set {path}: {parent} is not a mapping")
    section[key] = text if path in _TEXT_PATHS else parse_yaml(text, f"the value of {path}")
