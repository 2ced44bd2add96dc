"""Runs the real trtllm-serve in this process, with the user's YAML and flags."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import yaml

from trtllm_dyndraft.trtllm.arguments import apply_settings
from trtllm_dyndraft.trtllm.translate import translate_args
from trtllm_dyndraft.trtllm.versions import require_supported_version

_COMMAND = "trtllm-serve"


def run_trtllm_serve(model: str, llm_args: Mapping[str, Any], extra_args: list[str]) -> None:
    """Run trtllm-serve on a translated copy of `llm_args`, since it rejects unknown keys."""
    require_supported_version()
    translation = translate_args(llm_args)
    settings = translation.build_settings()
    entry_points = metadata.distribution("tensorrt_llm").entry_points
    main = entry_points.select(group="console_scripts")[_COMMAND].load()
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as config_file:
        yaml.safe_dump(translation.args, config_file)
        config_file.flush()
        sys.argv = [_COMMAND, "serve", model, "--config", config_file.name, *extra_args]
        with apply_settings(settings):
            main()
