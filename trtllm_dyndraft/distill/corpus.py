"""Training samples, and the shard files that store them."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from trtllm_dyndraft.models.config import DecoderConfig
from trtllm_dyndraft.paths import publish_file

MIN_SAMPLE_LEN = 3  # after the template's prefix: a hidden state, an input token and a label
FINAL_STATE = 3  # the index of the final normed state in `TrainingSample.states`


@dataclass(frozen=True, slots=True)
class TrainingSample:
    """A token sequence, with the target's hidden states."""

    tokens: Tensor  # [length]
    states: Tensor  # [length, 4, hidden]: the three default aux layers, then the final normed state

    def __len__(self) -> int:
        return len(self.tokens)


def save_shard(samples: list[TrainingSample], path: Path) -> None:
    tensors = {
        "tokens": torch.cat([sample.tokens for sample in samples]),
        "states": torch.cat([sample.states for sample in samples]),
        "lengths": torch.tensor([len(sample) for sample in samples]),
    }
    with publish_file(path) as temporary_path:
        save_file(tensors, temporary_path)


def load_shard(path: Path, config: DecoderConfig) -> list[TrainingSample]:
    """Return views of a memory map, so that a corpus may be larger than memory."""
    try:
        shard = load_file(path)
        _validate_shard(shard, config)
    except (SafetensorError, ValueError, OSError) as error:
        raise ValueError(
            f"{path} is truncated or is not a shard of this corpus ({error}): "
            "delete it to regenerate it"
        ) from None
    lengths = shard["lengths"].tolist()
    return list(map(TrainingSample, shard["tokens"].split(lengths), shard["states"].split(lengths)))


def _validate_shard(shard: dict[str, Tensor], config: DecoderConfig) -> None:
    if missing_names := [name for name in ("tokens", "states", "lengths") if name not in shard]:
        raise ValueError(f"missing tensors: {', '.join(missing_names)}")
    tokens, states, lengths = shard["tokens"], shard["states"], shard["lengths"]
    if not (
        tokens.dtype == lengths.dtype == torch.int64
        and states.is_floating_point()
        and tokens.ndim == lengths.ndim == 1
        and states.shape == (len(tokens), FINAL_STATE + 1, config.hidden_size)
        and 0 < lengths.sum() == len(tokens)
        and lengths.min() > 0
        and 0 <= tokens.min() <= tokens.max() < config.vocab_size
    ):
        raise ValueError(
            "tokens, states and lengths do not match each other, or "
            f"hidden_size={config.hidden_size} and vocab_size={config.vocab_size}"
        )
