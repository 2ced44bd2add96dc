"""The extension's settings for one LLM, and their environment variables."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from trtllm_dyndraft.config.speculative import AutoDraftConfig

MODE_VARIABLE = "TRTLLM_DYNDRAFT"
STATS_VARIABLE = f"{MODE_VARIABLE}_STATS_FILE"
AUTO_VARIABLES = {
    f"{MODE_VARIABLE}_{field.upper()}": field
    for field in ("min_draft_len", "max_graphs", "load_profile", "save_profile")
}
ENV_OVERRIDES_KEY = "DYNDRAFT_WORKER_SETTINGS"
"""Holds the settings as JSON. It is never read from `os.environ`, which outlives an LLM."""


def _read_stats_files() -> list[Path]:
    return [Path(name).expanduser()] if (name := os.environ.get(STATS_VARIABLE)) else []


class ExtensionSettings(BaseModel):
    auto: AutoDraftConfig | None = None
    schedule: dict[int, int] | None = None
    """The static schedule, and auto's fallback. None leaves the length to TensorRT-LLM."""
    identity: dict[str, str] = {}
    """What a profile's step latencies depend on."""
    stats_files: list[Path] = Field(default_factory=_read_stats_files)
    """Files or pipes that get one line of JSON per iteration."""

    @classmethod
    def from_environment(cls) -> ExtensionSettings | None:
        """Read the `TRTLLM_DYNDRAFT*` variables. Return None if the extension is off."""
        mode = os.environ.get(MODE_VARIABLE, "").strip().lower()
        if mode in ("", "0", "off"):
            return None
        if mode not in ("auto", "static"):
            raise ValueError(f"{MODE_VARIABLE} is {mode!r}: use auto, static or off")
        names = [name for name in AUTO_VARIABLES if os.environ.get(name)]
        if names and mode != "auto":
            raise ValueError(f"{names[0]} needs {MODE_VARIABLE}=auto")
        fields = {AUTO_VARIABLES[name]: os.environ[name] for name in names}
        try:
            return cls(auto=AutoDraftConfig.model_validate(fields) if mode == "auto" else None)
        except ValidationError as error:
            details = error.errors()[0]
            name = f"{MODE_VARIABLE}_{str(details['loc'][0]).upper()}"
            raise ValueError(f"{name}={details['input']!r}: {details['msg']}") from None

    @classmethod
    def from_llm_args(cls, llm_args: Any) -> ExtensionSettings | None:
        """Return the settings that `llm_args` carries. AutoDeploy's has no `env_overrides`."""
        text = (getattr(llm_args, "env_overrides", None) or {}).get(ENV_OVERRIDES_KEY)
        return cls.model_validate_json(text) if text else None
