"""Graph batch sizes, and the padded-shape lookup against a linear search."""

from hypothesis import given
from hypothesis import strategies as st

from trtllm_dyndraft.config.engine import CudaGraphConfig
from trtllm_dyndraft.config.schedule import get_draft_len_for_batch_size
from trtllm_dyndraft.core.shapes import BatchDescriptor, ShapeIndex, get_graph_batch_sizes

SHAPES = st.builds(
    BatchDescriptor, st.integers(1, 6), st.integers(0, 1), st.sampled_from([None, 8])
)


@given(st.lists(SHAPES), SHAPES)
def test_the_padded_shape_is_the_smallest_captured_one_that_fits(captured, shape):
    index = ShapeIndex(captured)
    fitting = [s for s in captured if s[1:] == shape[1:] and s.batch_size >= shape.batch_size]
    assert index.find_padded_shape(shape) == min(fitting, default=None)
    assert len(list(index)) == len(set(captured))


def test_a_schedule_turns_padding_on_before_sizes_are_generated():
    config = CudaGraphConfig(max_batch_size=40)
    assert get_graph_batch_sizes(config, 256) == [*range(1, 33), 40]
    assert get_graph_batch_sizes(config, 256, [5, 99]) == [1, 2, 4, 5, 8, 16, 24, 32, 40]


@given(st.dictionaries(st.integers(1, 300), st.integers(0, 8), min_size=1), st.integers(1, 300))
def test_padding_never_moves_a_batch_into_another_tier(table, max_batch_size):
    schedule = dict(sorted(table.items()))
    sizes = get_graph_batch_sizes(CudaGraphConfig(), max_batch_size, schedule)
    for batch_size in range(1, max_batch_size + 1):
        padded = min(size for size in sizes if size >= batch_size)
        assert get_draft_len_for_batch_size(schedule, padded) == get_draft_len_for_batch_size(
            schedule, batch_size
        )
