"""The scheduler stays within its limits, leaks no page and finishes every request."""

from hypothesis import given
from hypothesis import strategies as st

from trtllm_dyndraft import SamplingParams
from trtllm_dyndraft.engine.kv_cache_manager import KVCacheManager
from trtllm_dyndraft.engine.limits import EngineLimits
from trtllm_dyndraft.engine.request import Request
from trtllm_dyndraft.engine.scheduler import Scheduler

PAGE_SIZE, DRAFT_LEN, MAX_BATCH_SIZE = 4, 2, 4
CHAIN_LEN = DRAFT_LEN + 1
PARAMS = SamplingParams()


def create_scheduler(num_pages, max_num_tokens, chunked_prefill=True, reuse=True):
    limits = EngineLimits(MAX_BATCH_SIZE, max_num_tokens, DRAFT_LEN, DRAFT_LEN, 2 * reuse)
    return Scheduler(limits, KVCacheManager(num_pages, PAGE_SIZE, limits, reuse), chunked_prefill)


def create_request(prompt_len, output_len, request_class=Request):
    max_len = prompt_len + output_len
    return request_class(PARAMS, [0] * prompt_len, prompt_len, max_len, 0, 0, frozenset())


@given(
    sizes=st.lists(st.tuples(st.integers(1, 30), st.integers(1, 20)), min_size=1, max_size=12),
    num_pages=st.integers(13, 40),
    max_num_tokens=st.integers(MAX_BATCH_SIZE * CHAIN_LEN, 50),
    chunked=st.booleans(),
    reuse=st.booleans(),
    data=st.data(),
)
def test_every_request_finishes_within_the_limits(
    sizes, num_pages, max_num_tokens, chunked, reuse, data
):
    scheduler = create_scheduler(num_pages, max_num_tokens, chunked, reuse)
    manager, device_page_table, written_entries = scheduler.kv_cache_manager, {}, set()

    def get_entries(slot, start, end):
        return {(device_page_table[slot][p // PAGE_SIZE], p) for p in range(start, end)}

    requests = [create_request(*size) for size in sizes]
    scheduler.add_requests(requests)
    for _ in range(1000):
        scheduler.admit_requests(DRAFT_LEN)
        batch = scheduler.schedule_batch()
        while not scheduler.try_start_batch(batch, CHAIN_LEN, DRAFT_LEN):
            batch = scheduler.schedule_batch()
        if not batch.size:
            break
        assert batch.size <= MAX_BATCH_SIZE
        assert batch.num_prefill_tokens + CHAIN_LEN * len(batch.decoding) <= max_num_tokens
        used_pages = [page for pages in manager.page_table for page in pages]
        assert len(set(used_pages) - {0}) == num_pages - manager.num_free_pages
        assert reuse or len(set(used_pages)) == len(used_pages)

        output = scheduler.take_output()
        for _, allocation in output.new_requests:
            device_page_table[allocation.slot] = {}
        for slot, index, page in output.page_table_updates:
            device_page_table[slot][index] = page
        written_entries = {entry for entry in written_entries if entry[0] not in output.new_pages}
        for _, slot, start, end in batch.chunks:
            assert get_entries(slot, 0, start) <= written_entries
            written_entries |= get_entries(slot, start, end)
        for request, allocation in batch.decoding:
            pages = manager.page_table[allocation.slot]
            assert device_page_table[allocation.slot] == dict(enumerate(pages))
            assert len(pages) * PAGE_SIZE >= len(request.token_ids) + DRAFT_LEN
            assert not allocation.num_unprefilled
            num_emitted = data.draw(st.integers(1, min(CHAIN_LEN, request.num_remaining_tokens)))
            root = len(request.token_ids) - 1
            assert get_entries(allocation.slot, 0, root) <= written_entries
            written_entries |= get_entries(allocation.slot, root, root + num_emitted)
            request.append_tokens([0] * num_emitted, [])
        scheduler.complete_batch(batch)
    assert all(request.finish_reason == "length" for request in requests)
    assert manager.num_free_pages == num_pages


def test_aborting_requests_one_at_a_time_takes_linear_work():
    class CountingRequest(Request):
        hash_count = 0

        def __hash__(self):
            CountingRequest.hash_count += 1
            return id(self)

    scheduler = create_scheduler(num_pages=16, max_num_tokens=64)
    requests = [create_request(3, 3, CountingRequest) for _ in range(1000)]
    scheduler.add_requests(requests)
    scheduler.admit_requests(DRAFT_LEN)
    for request in requests[-2::-2]:
        scheduler.abort_requests([request])
    assert CountingRequest.hash_count < 10 * len(requests)
    assert [*scheduler.running, *scheduler.waiting] == requests[1::2]
    assert [request for request, _ in scheduler.take_output().new_requests] == requests[1:4:2]
