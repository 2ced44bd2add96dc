"""The sampling parameters and token history that the sampling ops read, indexed by slot."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

# An entry of `token_history` holds two flag bits, plus COUNT_INCREMENT for each occurrence of the
# token after the first `prompt_ignore_length` tokens. IGNORED_PROMPT_FLAG marks an occurrence
# among those first tokens, to which only the repetition penalty applies.
END_TOKEN_FLAG, IGNORED_PROMPT_FLAG, COUNT_INCREMENT = 1, 2, 4

# Logits are clamped, so that no arithmetic on them produces a NaN. The drafter's bound is low
# enough that float32 still resolves the noise added to it, so even non-finite draft logits are
# sampled from the distribution that rejection sampling assumes.
MAX_LOGIT, MAX_DRAFT_LOGIT = 1e30, 1e4
BANNED_LOGIT_THRESHOLD = -MAX_LOGIT / 2  # a lower logit is that of a banned token

# With `NoiseConfig.per_step` these random streams are independent. Otherwise they are identical.
TARGET_STREAM, DRAFT_STREAM, ACCEPTANCE_STREAM = 0, 1, 2
NUM_STREAMS = 3


class SamplingState(NamedTuple):
    """The inputs of the logits processors, the temperature, and min-p, top-k and top-p."""

    seeds: Tensor  # [slots] int64, as are the next four
    seq_lens: Tensor  # [slots] increases at every step, so it keys per-step noise
    has_logits_processors: Tensor  # [slots] if 0, `token_history` and `logit_bias` are undefined
    min_end_position: Tensor  # [slots] end tokens are banned after any lower position
    top_k: Tensor  # [slots] 0 keeps every token
    temperature: Tensor  # [slots] float32, as are the next five; 0 for greedy
    top_p: Tensor  # [slots]
    min_p_logit_gap: Tensor  # [slots] -temperature * log(min_p)
    repetition_penalty: Tensor  # [slots]
    presence_penalty: Tensor  # [slots]
    frequency_penalty: Tensor  # [slots]
    token_history: Tensor  # [slots, vocab_size] int32
    logit_bias: Tensor  # [slots, vocab_size] float32


class NoiseConfig(NamedTuple):
    """How the Gumbel noise is keyed and computed."""

    per_step: bool  # if False, noise depends on the position alone, and the drafter shares it
    float64: bool
