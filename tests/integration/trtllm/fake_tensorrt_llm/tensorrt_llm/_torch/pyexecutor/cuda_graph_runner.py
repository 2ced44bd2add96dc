"""Graphs keyed by batch size and draft length. A missing key runs eagerly, with no message."""

from bisect import bisect_left

from tensorrt_llm._torch.speculative.utils import get_draft_len_for_batch_size, has_schedule

CUDA_GRAPH_DUMMY_REQUEST_ID = (1 << 64) - 1


class CUDAGraphRunner:
    def __init__(self, llm_args, get_tokens_per_step, max_draft_len, dist):
        config, spec_config = llm_args.cuda_graph_config, llm_args.speculative_config
        self.enabled = config is not None
        self.padding_enabled = self.enabled and config.enable_padding
        self._get_tokens_per_step = get_tokens_per_step
        self._dist = dist if llm_args.enable_attention_dp else None
        max_size = llm_args.max_num_tokens // get_tokens_per_step(max_draft_len)
        sizes = config.batch_sizes if config else []
        self.supported_batch_sizes = sorted(
            {min(s, max_size, llm_args.max_batch_size) for s in sizes}
        )
        self.dynamic_draft_len_mapping = has_schedule(spec_config) and {
            size: get_draft_len_for_batch_size(spec_config.draft_len_schedule, size, max_draft_len)
            for size in self.supported_batch_sizes
        }
        self.graphs, self.padding_dummy_requests = set(), {}

    def _round_up_batch_size_with_draft_len(self, batch_size, draft_len):
        sizes = [size for size in self.supported_batch_sizes if size >= batch_size]
        if not self.dynamic_draft_len_mapping:
            return min(sizes, default=0)
        # The bisection assumes that the length never rises with the batch size.
        negated = [-self.dynamic_draft_len_mapping[size] for size in sizes]
        index = bisect_left(negated, -draft_len)
        return sizes[index] if negated[index : index + 1] == [-draft_len] else 0

    def _get_padded_batch(self, batch, resource_manager, runtime_draft_len):
        """Append padding requests to `batch`, and return their number."""
        sizes = self._gather_sizes(batch)
        if not self.padding_enabled or None in sizes:
            return 0
        padded_size = self._round_up_batch_size_with_draft_len(max(sizes), runtime_draft_len)
        num_padding = padded_size - batch.batch_size
        dummy = num_padding > 0 and self._get_padding_dummy(resource_manager, runtime_draft_len)
        if not dummy:
            return 0
        batch.generation_requests += [dummy] * num_padding
        return num_padding

    def preallocate_padding_dummies(self, resource_manager):
        for draft_len in sorted({draft_len for _, draft_len in self.graphs}):
            sizes = range(1, max(self.supported_batch_sizes))
            if self.padding_enabled and any(
                self._round_up_batch_size_with_draft_len(size, draft_len) > size for size in sizes
            ):
                self._get_padding_dummy(resource_manager, draft_len)

    def find_graph_key(self, batch, draft_len):
        key = (batch.batch_size, draft_len)
        return key if set(self._gather_sizes(batch)) == {key[0]} and key in self.graphs else None

    def replay(self, key, current_inputs):
        assert key in self.graphs

    def _gather_sizes(self, batch):
        size = None if batch.context_requests else batch.batch_size
        return self._dist.tp_allgather(size) if self._dist else [size]

    def _get_padding_dummy(self, kv_cache_manager, draft_len):
        if draft_len not in self.padding_dummy_requests:
            num_draft_tokens = self._get_tokens_per_step(draft_len) - 1
            request_id = CUDA_GRAPH_DUMMY_REQUEST_ID - draft_len
            if dummy := kv_cache_manager.add_dummy_request(request_id, num_draft_tokens):
                self.padding_dummy_requests[draft_len] = dummy
        return self.padding_dummy_requests.get(draft_len)
