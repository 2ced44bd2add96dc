"""The arguments that every command which loads a model shares."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from trtllm_dyndraft.config.yaml_loader import load_config
from trtllm_dyndraft.paths import CHECKPOINT_FILE_PATTERN

ModelArg = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a directory.")]
ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        "--extra-llm-api-options",
        metavar="FILE",
        help="trtllm-serve's YAML: a mapping of LLM arguments.",
    ),
]
EngineOption = Annotated[str, typer.Option(help="auto, trtllm or embedded.")]


def read_llm_args(config: Path | None, engine: str) -> dict[str, Any]:
    """Return the arguments of `LLM` other than MODEL. `--engine` overrides the file's `engine`."""
    args = load_config(config)
    if "model" in args:
        raise ValueError(f"{config} has the key 'model': remove it, since the command takes MODEL")
    return args if engine == "auto" else args | {"engine": engine}


def get_nested_path(llm_args: dict[str, Any], *keys: str) -> Path | None:
    """Return the path under nested `keys`, or None. `llm_args` has not been validated yet."""
    value: Any = llm_args
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return Path(value).expanduser() if isinstance(value, str) else None


def list_checkpoint_files(model: str, llm_args: dict[str, Any]) -> list[Path]:
    """Return the weights, configs and tokenizer files of a local target and drafter."""
    directories = [
        Path(model).expanduser(),
        get_nested_path(llm_args, "tokenizer"),
        get_nested_path(llm_args, "speculative_config", "speculative_model"),
        get_nested_path(llm_args, "speculative_config", "speculative_model_dir"),
    ]
    files = (file for directory in directories if directory for file in directory.glob("*"))
    return [file for file in files if CHECKPOINT_FILE_PATTERN.fullmatch(file.name)]
