"""The speculative modes, and rejection sampling from stored draft probabilities."""

from dataclasses import dataclass
from enum import IntEnum, auto

import numpy as np

from tests.integration.trtllm.simulation.gpu import GPU


class SpeculativeDecodingMode(IntEnum):
    MTP = auto()
    MTP_EAGLE_ONE_MODEL = auto()
    EAGLE3_ONE_MODEL = auto()
    DRAFT_TARGET_ONE_MODEL = auto()
    NGRAM = auto()
    SA = auto()
    PARD = auto()
    DFLASH = auto()
    DSPARK = auto()

    def support_dynamic_draft_len(self):
        return self.name not in ("NGRAM", "DSPARK")


@dataclass
class SpecMetadata:
    draft_probs: np.ndarray
    """[slots, max_draft_len, vocabulary]"""

    def __init__(self, llm_args, max_draft_len):
        vocab_size = len(GPU.config.target_probs or [1])
        num_slots = llm_args.max_batch_size * llm_args.pipeline_parallel_size
        self.draft_probs = np.zeros((num_slots, max_draft_len, vocab_size))
        self._random = np.random.default_rng(0)

    def write_padding_onehot_draft_probs(self, padding_slot_ids, draft_len):
        self.draft_probs[padding_slot_ids, :draft_len] = 0
        self.draft_probs[padding_slot_ids, :draft_len, 0] = 1

    def sample_step(self, request, drafts, draft_len):
        """Return the tokens that rejection sampling emits, and the next draft tokens."""
        slot, target_probs = request.py_seq_slot, np.array(GPU.config.target_probs)
        padding_slots = [slot] if request.py_needs_onehot_draft_probs else []
        self.write_padding_onehot_draft_probs(padding_slots, draft_len)
        tokens, residual = [], target_probs
        for token, probs in zip(drafts, self.draft_probs[slot], strict=False):
            if self._random.random() * probs[token] >= target_probs[token]:
                residual = (target_probs - probs).clip(1e-30)
                break
            tokens.append(token)
        self.draft_probs[slot, :draft_len] = GPU.config.draft_probs
        return tokens + self._sample_tokens(residual, 1), self._sample_tokens(
            GPU.config.draft_probs, draft_len
        )

    def _sample_tokens(self, weights, count):
        bounds = np.cumsum(weights)
        return bounds.searchsorted(self._random.random(count) * bounds[-1]).tolist()
