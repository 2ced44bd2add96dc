"""The sampling kernels agree with their references."""

import pytest
import torch

from tests.draft_trees import pack_trees
from tests.sampling_cases import (
    NUM_PAST,
    PADDING_SLOT,
    SETTINGS,
    copy_to,
    make_mixed_state,
    make_random_logits,
)
from trtllm_dyndraft.ops.reference import draft_sampling as draft_reference
from trtllm_dyndraft.ops.reference import sampling as reference
from trtllm_dyndraft.ops.sampling_state import NoiseConfig
from trtllm_dyndraft.ops.triton import draft_sampling as draft_kernels
from trtllm_dyndraft.ops.triton import sampling as kernels

SHARED, PER_STEP_FLOAT64 = (
    NoiseConfig(per_step=False, float64=False),
    NoiseConfig(per_step=True, float64=True),
)
SLOTS = torch.arange(len(SETTINGS))


@pytest.fixture
def vocab_size(device, monkeypatch):
    """Llama 3's size on a GPU. The interpreter gets a small one that spans several chunks."""
    if torch.device(device).type == "cuda":
        return 128_256
    monkeypatch.setattr(kernels, "MAX_CHUNK_SIZE", 64)
    monkeypatch.setattr(draft_kernels, "MAX_CHUNK_SIZE", 32)
    return 100


def make_forked_trees(padding=1):
    """Return, for each setting, a root with two children, the second of which has a child."""
    num_requests = len(SETTINGS)
    nodes = ([5, 3, 4, 4] * num_requests, [-1, 0, 0, 2] * num_requests, [0, 1, 1, 2] * num_requests)
    requests = (range(num_requests), [NUM_PAST] * num_requests, [4] * num_requests)
    return pack_trees(*requests, *nodes, padding=padding, padding_slot=PADDING_SLOT)


@pytest.mark.parametrize(
    ("noise", "dtype"), [(SHARED, torch.bfloat16), (PER_STEP_FLOAT64, torch.float32)]
)
def test_sample_target_tokens_matches_reference(device, vocab_size, noise, dtype):
    tree = make_forked_trees()
    logits = make_random_logits(len(tree.tokens), vocab_size, dtype=dtype)
    logits[[2, 13, -1], [0, vocab_size - 1, 7]] = float("nan")
    logits[[9, 14], 70] = float("inf")
    logits[[10, 15, 19], 3:] = float("-inf")
    args = [logits, tree, make_mixed_state(vocab_size), noise]

    samples = kernels.sample_target_tokens(*copy_to(device, args)).tolist()

    assert samples[:-1] == reference.sample_target_tokens(*args).tolist()[:-1]
    assert [node for node, token in enumerate(samples[:-1]) if token < 0] == [2, 13]


def test_greedy_ties_select_the_lowest_token_id(device, vocab_size):
    tree = pack_trees([0], [NUM_PAST], [1], [5], [-1], [0])
    logits = torch.zeros(1, vocab_size)
    logits[0, [70, 71, vocab_size - 1]] = 1
    args = [logits, tree, make_mixed_state(vocab_size), SHARED]
    assert kernels.sample_target_tokens(*copy_to(device, args)).item() == 70


def test_compute_target_logprobs_matches_reference(device, vocab_size):
    tree = make_forked_trees(padding=0)
    logits = make_random_logits(len(tree.tokens), vocab_size, dtype=torch.bfloat16)
    logits[8], logits[9, 3:] = float("-inf"), float("-inf")
    args = [logits, tree, make_mixed_state(vocab_size), slice(3, len(logits))]
    torch.testing.assert_close(
        kernels.compute_target_logprobs(*copy_to(device, args)).cpu(),
        reference.compute_target_logprobs(*args),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize(("noise", "is_mapped"), [(SHARED, True), (PER_STEP_FLOAT64, False)])
def test_sample_draft_tokens_matches_reference(device, vocab_size, noise, is_mapped):
    token_ids = torch.arange(0, vocab_size, 2) if is_mapped else None
    logits = make_random_logits(len(SLOTS), len(token_ids) if is_mapped else vocab_size)
    logits[0], logits[2, 5], logits[3, 6] = float("nan"), float("inf"), float("nan")
    args = [logits, token_ids, SLOTS, SLOTS + 3, 3, make_mixed_state(vocab_size), noise]

    tokens, probs = draft_kernels.sample_draft_tokens(*copy_to(device, args))

    expected_tokens, expected_probs = draft_reference.sample_draft_tokens(*args)
    assert tokens.tolist() == expected_tokens.tolist()
    torch.testing.assert_close(probs.cpu(), expected_probs, atol=1e-7, rtol=1e-4)


def test_update_token_history_matches_reference(device):
    state = make_mixed_state(16)
    device_state = copy_to(device, state)
    slots = torch.tensor([6, 2, PADDING_SLOT, 1])
    emitted = torch.arange(4 * 43).view(4, 43) % 5
    emitted[1, 5:], emitted[2], emitted[3, 4:] = -1, -1, -1

    reference.update_token_history(emitted[:, 3:], slots, state)
    kernels.update_token_history(emitted.to(device)[:, 3:], slots.to(device), device_state)

    assert device_state.seq_lens.tolist() == state.seq_lens.tolist()
    assert state.seq_lens[slots].tolist() == [NUM_PAST + 41, NUM_PAST + 3, 0, NUM_PAST + 2]
    assert device_state.token_history[[1, 6]].tolist() == state.token_history[[1, 6]].tolist()
