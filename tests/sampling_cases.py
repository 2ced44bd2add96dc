"""A batch that mixes every sampling setting, for comparing kernels with their references."""

import dataclasses

import numpy as np
import torch

from trtllm_dyndraft.config.sampling import SamplingParams
from trtllm_dyndraft.sampling.state import NewRequestData, SamplingStateTable

PROCESSOR_SETTINGS = {
    "repetition_penalty": 1.3,
    "presence_penalty": 0.4,
    "frequency_penalty": 0.7,
    "prompt_ignore_length": 2,
    "logit_bias": {1: float("-inf"), 2: 3.0},
    "min_tokens": 3,
}
SETTINGS = [
    {},
    PROCESSOR_SETTINGS,
    {"temperature": 0.7},
    {"temperature": 1.2, "top_p": 0.5},
    {"temperature": 1.5, "top_k": 6},
    {"temperature": 0.9, "min_p": 0.2},
    {"temperature": 1.1, "min_p": 0.01, "top_k": 20, "top_p": 0.8, **PROCESSOR_SETTINGS},
]
PADDING_SLOT = len(SETTINGS)
NUM_PAST = 5


def make_mixed_state(vocab_size, seed=0):
    """Return a slot for each of SETTINGS, with a history of ids below 8, then a padding slot."""
    rng = np.random.default_rng(seed)
    table = SamplingStateTable(PADDING_SLOT + 1, vocab_size, torch.device("cpu"))
    for slot, settings in enumerate(SETTINGS):
        tokens = rng.integers(8, size=NUM_PAST + 1).tolist()
        params = SamplingParams(**settings)
        table.add_requests(
            [NewRequestData(slot, params, seed, slot, tokens, NUM_PAST, frozenset({0}))]
        )
    return table.state


def make_random_logits(num_rows, vocab_size, seed=0, dtype=torch.float32):
    """Return logits that favour ids below 8, so that the logits processors change the result."""
    logits = torch.randn(num_rows, vocab_size, generator=torch.Generator().manual_seed(seed))
    logits[:, :8] += 2
    return logits.to(dtype)


def copy_to(device, value):
    """Deep-copy the tensors in `value` to `device`."""
    if isinstance(value, torch.Tensor):
        return value.to(device, copy=True)
    if hasattr(value, "_make"):  # a NamedTuple
        return value._make(copy_to(device, tuple(value)))
    if type(value) in (list, tuple):
        return type(value)(copy_to(device, item) for item in value)
    if dataclasses.is_dataclass(value):
        return type(value)(
            *copy_to(device, [getattr(value, f.name) for f in dataclasses.fields(value)])
        )
    return value
