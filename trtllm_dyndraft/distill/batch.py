"""Packs training samples into one flat batch."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from trtllm_dyndraft.distill.corpus import TrainingSample


@dataclass(frozen=True, slots=True)
class PackedBatch:
    """At index i, a head reads the target's states at i and token i + 1, and predicts i + 2."""

    tokens: Tensor  # [tokens]
    states: Tensor  # [tokens, 4, hidden]
    offsets: Tensor  # [tokens] the index of the token in its sample
    num_remaining: Tensor  # [tokens] the number of later tokens in its sample
    positions: Tensor  # [tokens] the index of the token in its context
    contexts: list[range]  # Tokens attend only within their context.

    @classmethod
    def from_samples(
        cls, samples: list[TrainingSample], like: Tensor, long_context_len: int = 0
    ) -> Self:
        """Pack `samples` on the device of `like`, with the states in its dtype.

        Each sample is one context, but the first ones are concatenated up to `long_context_len`.
        """
        contexts: list[range] = []
        for sample in samples:
            end = contexts[-1].stop if contexts else 0
            start = contexts.pop().start if 0 < end < long_context_len else end
            contexts.append(range(start, end + len(sample)))
        offsets = [torch.arange(len(sample)) for sample in samples]
        return cls(
            tokens=torch.cat([sample.tokens for sample in samples]).to(like.device),
            states=torch.cat([sample.states for sample in samples]).to(like),
            offsets=torch.cat(offsets).to(like.device),
            num_remaining=torch.cat([offset.flip(0) for offset in offsets]).to(like.device),
            positions=torch.cat([torch.arange(len(c)) for c in contexts]).to(like.device),
            contexts=contexts,
        )
