"""The executor's loop: plain, with overlap, or with microbatches in a pipeline."""

from collections import deque
from dataclasses import dataclass

from tensorrt_llm import LAYOUT
from tensorrt_llm._torch.pyexecutor.llm_request import (
    LlmRequest,
    LlmRequestState,
    ScheduledRequests,
)
from tensorrt_llm._torch.pyexecutor.resource_manager import KVCacheManagerV2
from tensorrt_llm._torch.speculative.utils import resolve_draft_len
from tests.integration.trtllm.simulation.gpu import GPU

ATTENTION_DP_DUMMY_REQUEST_ID = 0


@dataclass(kw_only=True)
class SampleState:
    requests: list
    batch: ScheduledRequests
    outputs: dict
    ends_at: float


class PyExecutor:
    is_warmup = False

    def __init__(self, resource_manager, scheduler, model_engine, sampler, dist, max_num_sequences):
        self.model_engine, self.dist, self.llm_args = model_engine, dist, model_engine.llm_args
        self.kv_cache_manager, self.active_requests = resource_manager, []
        self.waiting_queue, self._responses = deque(), []
        self._free_slots = list(range(max_num_sequences))
        self._max_width = model_engine.get_tokens_per_step(model_engine.max_draft_len) - 1
        if LAYOUT == "decoder_graphs":
            self.runtime_draft_len = model_engine.max_draft_len
        model_engine.warmup(resource_manager)

    def _handle_dynamic_draft_len(self, scheduled_batch):
        owner = self if LAYOUT == "decoder_graphs" else self.model_engine
        owner.runtime_draft_len = resolve_draft_len(self.model_engine, scheduled_batch)

    def event_loop(self, fetch, respond):
        """Rank 0 calls `fetch` and `respond`. The loop ends when `fetch` returns None."""
        has_overlap = not self.llm_args.disable_overlap_scheduler
        depth = self.dist.pp_size if self.dist.pp_size > 1 else 1 + has_overlap
        in_flight = deque([None] * (depth - 1))
        while True:
            has_work = bool(self.active_requests or self.waiting_queue or any(in_flight))
            reports, self._responses = self.dist.allgather((has_work, self._responses)), []
            items = []
            if self.dist.rank == 0:
                senders = reports[: self.dist.tp_size if self.llm_args.enable_attention_dp else 1]
                if responses := [response for _, sent in senders for response in sent]:
                    respond(responses)
                items = fetch(not any(has_work for has_work, _ in reports))
            if (items := self.dist.broadcast(items)) is None:
                return
            self._enqueue_requests(items)
            self._fetch_and_activate_new_requests()
            microbatches = filter(None, in_flight) if self.dist.pp_size > 1 else ()
            in_flight.append(
                self._launch_step({r for s in microbatches for r in s.batch.all_requests()})
            )
            if sample_state := in_flight.popleft():
                self._update_requests(sample_state)
                self._update_resources(sample_state)
            if depth == 2 > self.dist.pp_size and in_flight[0]:
                for request in in_flight[0].requests:
                    if request.num_remaining_tokens == 1:
                        request.state = LlmRequestState.GENERATION_TO_COMPLETE

    def _enqueue_requests(self, items):
        for request_id, prompt, max_tokens, rank, disaggregated_params in items:
            request = LlmRequest(request_id, prompt, max_tokens)
            if disaggregated_params:
                request.state = LlmRequestState.GENERATION_IN_PROGRESS
                request.tokens += disaggregated_params.first_gen_tokens
                request.transferred_draft_tokens = disaggregated_params.draft_tokens
            rank = request_id % self.dist.tp_size if rank is None else rank
            if not self.llm_args.enable_attention_dp or rank == self.dist.tp_rank:
                self.waiting_queue.append(request)

    def _fetch_and_activate_new_requests(self):
        while self.waiting_queue and self._free_slots:
            self.active_requests.append(self.waiting_queue.popleft())
            self.active_requests[-1].py_seq_slot = self._free_slots.pop()

    def _schedule(self, in_flight_requests):
        batch, budget, manager = (
            ScheduledRequests(),
            self.llm_args.max_num_tokens,
            self.kv_cache_manager,
        )
        is_v2 = isinstance(manager, KVCacheManagerV2)
        for request in self.active_requests:
            if request in in_flight_requests or request.state.name == "GENERATION_TO_COMPLETE":
                continue
            if draft_tokens := request.transferred_draft_tokens:
                request.py_draft_tokens, request.transferred_draft_tokens = draft_tokens, None
            is_prefill = request.state == LlmRequestState.CONTEXT_INIT
            num_tokens = 1 + (len(request.py_draft_tokens) if is_v2 else self._max_width)
            if is_prefill:
                num_tokens = request.orig_prompt_len - request.context_current_position
                if self.llm_args.enable_chunked_prefill and num_tokens > budget:
                    num_tokens = budget - budget % 32
                request.context_chunk_size = num_tokens
            is_full = (
                batch.batch_size == self.llm_args.max_batch_size or not 0 < num_tokens <= budget
            )
            if is_full or not manager.add_sequence(request):
                break
            budget -= num_tokens
            if is_v2 and not is_prefill:
                manager.try_allocate_generation(request)
            (batch.context_requests if is_prefill else batch.generation_requests).append(request)
        return batch

    def _launch_step(self, in_flight_requests):
        batch, manager, dummy = self._schedule(in_flight_requests), self.kv_cache_manager, None
        if not any(self.dist.tp_allgather(batch.batch_size)):
            return None
        if not batch.batch_size:
            dummy = manager.add_dummy_request(ATTENTION_DP_DUMMY_REQUEST_ID, self._max_width)
            batch.generation_requests.append(dummy)
            if isinstance(manager, KVCacheManagerV2):
                manager.try_allocate_generation(dummy)
        self._handle_dynamic_draft_len(batch)
        manager.prepare_resources(batch)
        owner = self if LAYOUT == "decoder_graphs" else self.model_engine
        self.model_engine.is_warmup = self.is_warmup
        outputs = self.model_engine.forward(batch, manager, owner.runtime_draft_len)
        for request in batch.context_requests:
            request.context_current_position += request.context_chunk_size
            if request in outputs:
                request.state = LlmRequestState.GENERATION_IN_PROGRESS
                request.py_draft_tokens = [1] * self._max_width
        if dummy:
            manager.free_resources(dummy)
        requests = [dummy] if dummy else list(outputs)
        return SampleState(requests=requests, batch=batch, outputs=outputs, ends_at=GPU.busy_until)

    def _update_requests(self, sample_state, resource_manager=None):
        GPU.wait_until(max(self.dist.pp_allgather(sample_state.ends_at)))
        for request, (new_tokens, next_drafts) in sample_state.outputs.items():
            if request.state == LlmRequestState.GENERATION_COMPLETE:
                continue
            request.py_num_accepted_draft_tokens = len(new_tokens) - 1
            request.py_rewind_len = len(next_drafts) - request.py_num_accepted_draft_tokens
            request.py_draft_tokens = next_drafts
            request.py_decoding_iter += 1
            request.tokens += new_tokens[: request.num_remaining_tokens]
            if not request.num_remaining_tokens:
                request.state = LlmRequestState.GENERATION_COMPLETE

    def _update_resources(self, sample_state):
        for request in filter(self.active_requests.__contains__, sample_state.outputs):
            is_finished = request.state == LlmRequestState.GENERATION_COMPLETE
            tokens = request.tokens[request.orig_prompt_len :]
            self._responses.append(
                (request.py_request_id, tokens, is_finished, request.py_decoding_iter)
            )
            if is_finished:
                self.active_requests.remove(request)
                self._free_slots.append(request.py_seq_slot)
                self.kv_cache_manager.free_resources(request)
            elif request in sample_state.batch.generation_requests:
                self.kv_cache_manager.rewind_allocation(request)

    def shutdown(self):
        self.model_engine.cuda_graph_runner.graphs.clear()
