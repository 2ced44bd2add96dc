"""Work items cover each tile's keys exactly once, and no two splits share a workspace entry."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")
from trtllm_dyndraft.ops.metadata import QueryGroup
from trtllm_dyndraft.ops.triton.attention_work_items import plan_work_items

REQUESTS = st.lists(  # of (num_past, query_len)
    st.tuples(st.integers(0, 300) | st.integers(0, 131_000), st.integers(0, 20)),
    min_size=1,
    max_size=4,
)


def list_work_items(requests, heads_per_kv, block_m, num_partitions, device, sliding_window=None):
    """Return the fields of each work item that is not empty."""
    num_past, query_len = torch.tensor(requests, device=device).T.contiguous()
    slots, query_start = torch.arange(len(requests), device=device), query_len.cumsum(0) - query_len
    group = QueryGroup(slots, query_start, query_len, num_past, max(int(query_len.max()), 1))
    num_tokens = max(int(query_len.sum()), 1)
    work_items = plan_work_items(
        group, num_tokens, heads_per_kv, 2, block_m, num_partitions, sliding_window
    )
    assert not work_items.semaphores.any()
    return [fields for fields in work_items.fields.tolist() if fields[2]]


@settings(max_examples=25)
@given(REQUESTS, st.sampled_from([1, 3, 4]), st.sampled_from([16, 64]), st.integers(1, 12))
def test_work_items_cover_each_tile_once(device, requests, heads_per_kv, block_m, num_partitions):
    splits_by_tile, partials = {}, []
    for fields in list_work_items(requests, heads_per_kv, block_m, num_partitions, device):
        slot, _, query_len, num_past, m_start, split, num_splits, first_partial = fields
        assert (num_past, query_len) == requests[slot]
        splits_by_tile.setdefault((slot, m_start), []).append((split, num_splits))
        partials += [first_partial + split] * (num_splits > 1)
    assert splits_by_tile.keys() == {
        (slot, m_start)
        for slot, (_, query_len) in enumerate(requests)
        for m_start in range(0, query_len * heads_per_kv, block_m)
    }
    for splits in splits_by_tile.values():
        assert splits == [(split, len(splits)) for split in range(len(splits))]
    assert partials == list(range(len(partials)))
    assert len(partials) <= num_partitions


def test_split_counts_are_proportional_to_context_length(device):
    work_items = list_work_items([(100, 1), (8000, 1), (100, 1)], 4, 16, 12, device)
    assert [fields[0] for fields in work_items] == [0, *[1] * 11, 2]


def test_keys_outside_the_sliding_window_are_not_counted_as_work(device):
    work_items = list_work_items([(100, 1), (8000, 1), (600, 1)], 4, 16, 12, device, 256)
    assert [fields[0] for fields in work_items] == [0, 1, 1, 2, 2]
