"""A tiny target trained on a toy language, with heads of moderate acceptance."""

import random
from pathlib import Path
from typing import NamedTuple

import torch

from tests import tiny_models
from trtllm_dyndraft import (
    DFlashDecodingConfig,
    DSparkDecodingConfig,
    Eagle3DecodingConfig,
    MTPDecodingConfig,
)

_RNG = random.Random(0)
PHRASES = [[_RNG.randrange(128) for _ in range(_RNG.randint(2, 5))] for _ in range(48)]
SUCCESSORS = [_RNG.sample(range(len(PHRASES)), 3) for _ in PHRASES]


def generate_toy_text(seed, length):
    """Return a Markov chain of phrases, each of which has three successors."""
    rng, tokens = random.Random(seed), []
    phrase = rng.randrange(len(PHRASES))
    while len(tokens) < length:
        tokens += PHRASES[phrase]
        phrase = rng.choice(SUCCESSORS[phrase])
    return tokens[:length]


CONFIG_CLASSES = {
    "eagle3": Eagle3DecodingConfig,
    "mtp": MTPDecodingConfig,
    "dflash": DFlashDecodingConfig,
    "dspark": DSparkDecodingConfig,
}


class TrainedModels(NamedTuple):
    target: Path
    eagle3: Path
    mtp: Path
    dflash: Path
    dspark: Path

    def config(self, kind="eagle3", max_draft_len=4, **settings):
        return CONFIG_CLASSES[kind](
            speculative_model=getattr(self, kind), max_draft_len=max_draft_len, **settings
        )


def train_models(directory):
    from trtllm_dyndraft.distill.fitting import train_head
    from trtllm_dyndraft.distill.training import Recipe

    model = tiny_models.load_reference(tiny_models.write_target(directory / "untrained"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3)
    texts = torch.tensor([generate_toy_text(1000 + seed, 48) for seed in range(960)])
    for batch in texts.split(12):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory / "target")
    recipe = Recipe(epochs=4, batch_tokens=384, learning_rate=0.02)
    for kind in CONFIG_CLASSES:
        train_head(model.requires_grad_(False), texts[:64].tolist(), directory / kind, kind, recipe)
    return TrainedModels(directory / "target", *(directory / kind for kind in CONFIG_CLASSES))
