import pytest
import torch

from trtllm_dyndraft.ops.chains import ChainLayoutCache


@pytest.mark.parametrize("draft_len", [0, 3, 31, 32, 70])
def test_chain_layout_is_causal_and_cached(draft_len):
    layouts, num_nodes = ChainLayoutCache(3, torch.device("cpu")), draft_len + 1
    layout = layouts[draft_len]
    assert layouts[draft_len] is layout
    assert layout.position_offsets.tolist() == [list(range(num_nodes))] * 3
    assert layout.packed_masks.dtype == torch.int32
    bits = (layout.packed_masks[2, :, :, None] >> torch.arange(32) & 1).flatten(1)
    assert bits.tolist() == torch.ones(num_nodes, 32 * (draft_len // 32 + 1)).tril().tolist()
