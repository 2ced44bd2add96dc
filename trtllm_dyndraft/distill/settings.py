"""The settings of `distill`, with their defaults. Free of torch, so that `--help` is fast."""

import math
from dataclasses import dataclass
from typing import Literal

HeadKind = Literal["eagle3", "mtp", "dflash", "dspark"]

DEFAULT_HEAD_KIND: HeadKind = "eagle3"
DEFAULT_SEED = 0


@dataclass(frozen=True, slots=True)
class CorpusConfig:
    """How the target generates its corpus."""

    num_tokens: int = 1_000_000
    batch_size: int = 256
    max_len: int = 640  # tokens per dialogue, including the chat template
    prompts: tuple[str, ...] = ()  # Each is answered once. The target generates the others.
    seed: int = DEFAULT_SEED
    is_time_limited: bool = False  # whether `Recipe.max_minutes` includes the generation


@dataclass(frozen=True, slots=True)
class Recipe:
    """How the head is trained."""

    epochs: float = 6
    max_minutes: float = math.inf  # The learning-rate schedule is shortened to fit.
    batch_tokens: int = 3072
    learning_rate: float = 3e-3
    draft_vocab_size: int = 16384  # EAGLE-3 and DSpark only
    seed: int = DEFAULT_SEED

    def __post_init__(self) -> None:
        for name in ("epochs", "max_minutes", "batch_tokens", "draft_vocab_size"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be greater than 0, not {getattr(self, name)}")
