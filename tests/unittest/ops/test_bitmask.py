"""`apply_token_bitmask`, against llguidance's own NumPy function."""

import torch
from llguidance.numpy import apply_token_bitmask_inplace

from trtllm_dyndraft.ops.bitmask import apply_token_bitmask


def test_only_the_forbidden_tokens_of_the_listed_nodes_are_masked(device):
    torch.manual_seed(0)
    logits, nodes = torch.randn(400, 141), torch.randperm(400)[:300]
    bitmask = torch.randint(-(2**31), 2**31, (len(nodes), 5), dtype=torch.int32)
    actual = logits.to(device, copy=True)
    apply_token_bitmask(actual, bitmask.to(device), nodes.to(device))
    for node, words in zip(nodes, bitmask, strict=True):
        apply_token_bitmask_inplace(logits[node].numpy(), words.numpy())
    assert torch.equal(actual.cpu(), logits)
