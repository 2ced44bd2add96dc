"""Which directories `distill` may write to, and where it keeps the files of an unfinished run."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from trtllm_dyndraft.core.checkpoint_paths import BUILTIN_DIRECTORY
from trtllm_dyndraft.models.draft_head import HEAD_FORMAT_VERSION
from trtllm_dyndraft.paths import CHECKPOINT_FILE_PATTERN, is_temporary_path, validate_output_path

CONFIG_NAME, WEIGHTS_NAME, MANIFEST_NAME = "config.json", "model.safetensors", "corpus.json"
SHARD_PATTERN = "shard-[0-9]*.safetensors"

_HEAD_TENSOR = re.compile(
    r"(midlayer|model\.mtp_layers\.0|layers\.[01]|markov_head)\..*"
    r"|(fc|norm|hidden_norm|lm_head)\.weight|d2t|t2d"
)


def validate_directory(directory: Path | str, parameter: str) -> Path:
    """Return the resolved path. Raise ValueError if it holds a checkpoint of another origin."""
    path = Path(directory).expanduser().resolve()
    advice = f"choose a new or empty directory for {parameter}"
    if str(directory).startswith("builtin:") or path.is_relative_to(BUILTIN_DIRECTORY.resolve()):
        raise ValueError(f"{directory} is reserved for the built-in heads: {advice}")
    if path.exists() and not path.is_dir():
        raise ValueError(f"{directory} is not a directory: {advice}")
    for file in sorted(path.glob("*")):
        if CHECKPOINT_FILE_PATTERN.fullmatch(file.name) and not _is_written_by_distill(file):
            raise ValueError(
                f"{directory} holds another checkpoint ({file.name} is not a file that distill "
                f"wrote): {advice}"
            )
    return path


def validate_head_directory(directory: Path | str, parameter: str) -> Path:
    """Like `validate_directory`, and check that the head and its checkpoints can be written."""
    path = validate_directory(directory, parameter)
    for head_directory in {path, validate_directory(get_checkpoint_directory(path), parameter)}:
        for name in (CONFIG_NAME, WEIGHTS_NAME):
            validate_output_path(head_directory / name)
    return path


def get_checkpoint_directory(output: Path) -> Path:
    """Return `output`, unless it holds a head, which must stay until the training is complete."""
    if (output / WEIGHTS_NAME).exists():
        return get_auxiliary_directory(output, "checkpoint")
    return output


def get_auxiliary_directory(output: Path, purpose: str) -> Path:
    """Return a path that depends only on `output`, and is on the same file system."""
    if output.is_mount() or (output.parent.exists() and not os.access(output.parent, os.W_OK)):
        return output / f"distill-{purpose}"
    return output.with_name(f"{output.name}.distill-{purpose}")


def remove_checkpoint(output: Path) -> None:
    """Delete the head that an unfinished run left in the auxiliary directory of `output`."""
    directory = get_auxiliary_directory(output, "checkpoint")
    for file in (directory / WEIGHTS_NAME, directory / CONFIG_NAME):
        if _is_written_by_distill(file):
            file.unlink()
    with suppress(OSError):  # absent, or it holds other files
        directory.rmdir()


def _is_written_by_distill(file: Path) -> bool:
    try:
        if file.name == CONFIG_NAME:
            version = json.loads(file.read_bytes())["dyndraft_format_version"]
            return version in range(1, HEAD_FORMAT_VERSION + 1)
        if file.name == WEIGHTS_NAME and _is_written_by_distill(file.with_name(CONFIG_NAME)):
            with safe_open(file, "pt") as weights:
                return all(map(_HEAD_TENSOR.fullmatch, weights.keys()))
    except (OSError, ValueError, KeyError, TypeError, RecursionError, SafetensorError):
        return False
    is_shard = file.match(SHARD_PATTERN) and file.with_name(MANIFEST_NAME).exists()
    return is_shard or is_temporary_path(file)
