"""The two KV cache managers, each with one pool for the target and the drafter."""

from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest, LlmRequestState
from tests.integration.trtllm.simulation.gpu import KvAllocation


class KVCacheManager:
    """V1 allocates after the draft length is chosen, and always for the maximum length."""

    def __init__(self, max_draft_len, max_num_sequences):
        self.kv_cache_map, self._max_draft_len = {}, max_draft_len
        self._num_extra_tokens = max(max_draft_len - 1, 0)

    def add_sequence(self, request):
        capacity = request.orig_prompt_len + self._num_extra_tokens
        self.kv_cache_map.setdefault(request.py_request_id, KvAllocation(capacity))
        return True

    def add_dummy_request(self, request_id, num_draft_tokens):
        request = LlmRequest(request_id, [1] * (1 + num_draft_tokens), 1, is_dummy=True)
        request.state = LlmRequestState.GENERATION_IN_PROGRESS
        request.py_draft_tokens = [1] * num_draft_tokens
        if not self.add_sequence(request):
            return None
        self._grow_allocation(request, num_draft_tokens)
        return request

    def prepare_resources(self, batch):
        for request in batch.generation_requests:
            self._grow_allocation(
                request, 1 + max(len(request.py_draft_tokens), self._max_draft_len)
            )

    def rewind_allocation(self, request):
        width = max(
            request.py_rewind_len + request.py_num_accepted_draft_tokens, self._max_draft_len
        )
        self._grow_allocation(request, request.py_num_accepted_draft_tokens - width)

    def free_resources(self, request):
        del self.kv_cache_map[request.py_request_id]

    def _grow_allocation(self, request, num_tokens):
        allocation = self.kv_cache_map[request.py_request_id]
        allocation.set_capacity(allocation.capacity + num_tokens)


class KVCacheManagerV2(KVCacheManager):
    """V2 allocates while scheduling, by `py_draft_tokens`, and has one spare request slot."""

    def __init__(self, max_draft_len, max_num_sequences):
        super().__init__(max_draft_len, max_num_sequences)
        self._num_slots, self._allocated_draft_lens = max_num_sequences + 1, {}

    def add_sequence(self, request):
        has_slot = len({*self.kv_cache_map, request.py_request_id}) <= self._num_slots
        return has_slot and super().add_sequence(request)

    def try_allocate_generation(self, req):
        self._allocated_draft_lens[req.py_request_id] = len(req.py_draft_tokens)
        self._grow_allocation(req, 1 + len(req.py_draft_tokens))
        return True

    def revert_allocate_generation(self, req):
        self._grow_allocation(req, -1 - self._allocated_draft_lens.pop(req.py_request_id))

    def prepare_resources(self, batch):
        pass

    def rewind_allocation(self, request):
        self._grow_allocation(request, -request.py_rewind_len)
