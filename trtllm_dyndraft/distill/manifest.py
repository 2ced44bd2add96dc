"""A work directory's manifest: the model and the settings that its corpus depends on."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ValidationError

from trtllm_dyndraft.config.base import format_validation_error
from trtllm_dyndraft.distill.directories import MANIFEST_NAME
from trtllm_dyndraft.distill.prompt_prefixes import PROMPT_PREFIXES
from trtllm_dyndraft.distill.settings import CorpusConfig
from trtllm_dyndraft.models.checkpoint import Checkpoint

# The config keys that depend on how a checkpoint was saved, and do not change its outputs.
_IGNORED_CONFIG_KEYS = {"_name_or_path", "transformers_version", "dtype", "torch_dtype"}


class Manifest(BaseModel):
    """The contents of corpus.json. The last four fields are SHA-256 digests."""

    format_version: Literal[1]
    model: str  # informational: the same checkpoint may be at another path
    batch_size: int
    max_len: int
    seed: int
    prompts: str
    # Optional in format version 1. Without them, only the stored states identify the model.
    weights: str | None = None
    config: str | None = None
    tokenizer: str | None = None

    def compute_digest(self) -> str:
        """Return a digest that is equal for two runs if they can share a corpus."""
        return _hash_json(self.model_dump(exclude={"model"}))

    def find_differences(self, other: "Manifest") -> list[str]:
        """Return the names of the fields that this manifest has, and that differ in `other`."""
        fields = self.model_dump(exclude={"model"}, exclude_none=True)
        return [name for name, value in fields.items() if value != getattr(other, name)]


def build_manifest(
    checkpoint: Checkpoint, tokenizer: Any, stop_ids: list[int], config: CorpusConfig
) -> Manifest:
    model_config = {k: v for k, v in checkpoint.config.items() if k not in _IGNORED_CONFIG_KEYS}
    # What determines token ids, not tokenizer.json, whose text varies with library versions.
    tokenizer_state = [
        tokenizer.get_vocab(),
        json.loads(tokenizer.backend_tokenizer.to_str())["model"].get("merges"),
        tokenizer.encode("\n".join(PROMPT_PREFIXES)),  # covers the normalizer and the pre-tokenizer
        tokenizer.chat_template,
        stop_ids,
    ]
    return Manifest(
        format_version=1,
        model=checkpoint.name,
        batch_size=config.batch_size,
        max_len=config.max_len,
        seed=config.seed,
        prompts=_hash_json(config.prompts),
        weights=_hash_weights(checkpoint),
        config=_hash_json(model_config),
        tokenizer=_hash_json(tokenizer_state),
    )


def read_manifest(work_directory: Path) -> Manifest | None:
    """Return None if `work_directory` has no manifest."""
    path = work_directory / MANIFEST_NAME
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise ValueError(
            f"{path} is not a valid corpus manifest ({format_validation_error(error)}): "
            "choose another --work-dir"
        ) from None


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _hash_weights(checkpoint: Checkpoint) -> str:
    """Hash the tensors as stored, so that `--dtype`, the path and the sharding have no effect."""
    digest = hashlib.sha256()
    for name, read_tensor in sorted(checkpoint.open_tensors().items()):
        digest.update(name.encode())
        digest.update(read_tensor().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
