"""The rejection kernels agree with their reference."""

import pytest
import torch

from tests.draft_trees import pack_chains
from tests.sampling_cases import (
    NUM_PAST,
    PADDING_SLOT,
    copy_to,
    make_mixed_state,
    make_random_logits,
)
from trtllm_dyndraft.ops.reference import rejection as reference
from trtllm_dyndraft.ops.reference.draft_sampling import sample_draft_tokens
from trtllm_dyndraft.ops.sampling_state import NoiseConfig
from trtllm_dyndraft.ops.triton import rejection as kernels


@pytest.mark.parametrize("block_verification", [False, True])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_rejection_sample_matches_reference(device, monkeypatch, block_verification, is_mapped):
    vocab_size = 128_256 if torch.device(device).type == "cuda" else 40
    if vocab_size == 40:
        monkeypatch.setattr(kernels.sampling, "MAX_CHUNK_SIZE", 32)
    seed, noise = (
        2 * block_verification + is_mapped,
        NoiseConfig(per_step=True, float64=block_verification and is_mapped),
    )
    state, slots = (
        make_mixed_state(vocab_size, seed),
        torch.tensor([2, 6, 1, PADDING_SLOT, 3, 4, 5]),
    )
    lengths = torch.tensor([4, 4, 2, 0, 3, 1, 3])
    logits = make_random_logits(len(slots) * 4, vocab_size, seed).view(len(slots), 4, vocab_size)
    draft_logits = logits + 0.3 * make_random_logits(len(slots) * 4, vocab_size, seed + 9).view_as(
        logits
    )
    token_ids = torch.arange(vocab_size - 5).flip(0) if is_mapped else None
    draft_logits = list((draft_logits[..., token_ids] if is_mapped else draft_logits).unbind(1))[:3]
    tokens = [
        sample_draft_tokens(level, token_ids, slots, slots * 0 + NUM_PAST + depth, 1, state, noise)[
            0
        ]
        for depth, level in enumerate(draft_logits)
    ]
    tokens = torch.cat([slots[:, None], *tokens], 1).numpy()
    tree = pack_chains(slots.tolist(), [NUM_PAST] * len(slots), tokens, lengths.tolist())
    logits = logits[torch.arange(4) < lengths[:, None]]
    logits[[1, 11, -1], 3] = float("nan")  # two inner nodes of sampled chains, and a leaf
    args = [logits, tree, draft_logits, token_ids, block_verification, state, noise]

    samples, num_usable = kernels.rejection_sample(*copy_to(device, args))

    expected_samples, expected_usable = reference.rejection_sample(*args)
    assert samples.tolist() == expected_samples.tolist()
    assert num_usable.tolist() == expected_usable.tolist()
    assert samples[[1, 11, -1]].tolist() == [-1] * 3
