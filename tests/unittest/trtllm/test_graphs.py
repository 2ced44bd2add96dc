from hypothesis import given
from hypothesis import strategies as st

from trtllm_dyndraft.trtllm.graphs import GraphShapes, list_doubling_shapes

sizes, draft_lens = st.integers(1, 40), st.integers(0, 4)
shape_lists = st.lists(st.tuples(sizes, draft_lens))


def round_up_batch_size(graphs, batch_size, draft_len):
    graphs.draft_len = draft_len
    return graphs.round_up_batch_size(batch_size)


@given(shape_lists, shape_lists, sizes, draft_lens)
def test_a_batch_pads_to_the_smallest_graph_of_its_length(first, second, batch_size, draft_len):
    graphs = GraphShapes(4, 100, lambda draft_len: draft_len + 1)
    graphs.add_shapes(first)
    expected = {(size, k) for size, k in first + second if size * (k + 1) <= 100}
    assert graphs.add_shapes(second) == sorted(expected, reverse=True)
    fitting = [size for size, k in expected if size >= batch_size and k == draft_len]
    assert round_up_batch_size(graphs, batch_size, draft_len) == min(fitting, default=0)


@given(st.sets(sizes, min_size=1), st.sets(draft_lens, min_size=1))
def test_doubling_shapes_cover_every_batch_and_length_with_few_graphs(batch_sizes, lengths):
    graphs, max_size = GraphShapes(4, 200, lambda draft_len: draft_len + 1), max(batch_sizes)
    shapes = graphs.add_shapes(list_doubling_shapes(list(batch_sizes), lengths))
    for size in range(1, max_size + 1):
        assert all(round_up_batch_size(graphs, size, k) in batch_sizes for k in lengths)
    assert len(shapes) <= len(lengths) * max_size.bit_length()
