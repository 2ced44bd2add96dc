"""The C++ classes whose behaviour the executor depends on: requests, schedulers and KV pools."""

import enum
import pickle
import time
from types import SimpleNamespace

import torch

from tests.integration.trtllm.simulation.gpu import KvAllocation
from tests.integration.trtllm.upstream_mocks.stubs import Stub, define_module

NUM_BLOCKS = 1 << 14


class LlmRequestState(enum.Enum):
    """Schedulers run the requests from CONTEXT_INIT up to, but not including, TO_COMPLETE."""

    DISAGG_TRANS_ERROR = -1
    UNKNOWN = 0
    ENCODER_INIT = 1
    DISAGG_CONTEXT_WAIT_SCHEDULER = 7
    DISAGG_GENERATION_INIT = 8
    DISAGG_GENERATION_TRANS_IN_PROGRESS = 9
    CONTEXT_INIT = 10
    DISAGG_GENERATION_TRANS_COMPLETE = 12
    GENERATION_IN_PROGRESS = 13
    GENERATION_TO_COMPLETE = 14
    GENERATION_COMPLETE = 20
    DISAGG_CONTEXT_TRANS_IN_PROGRESS = 21
    DISAGG_CONTEXT_COMPLETE = 22


State = LlmRequestState
REQUEST_TYPES = ("CONTEXT_AND_GENERATION", "CONTEXT_ONLY", "GENERATION_ONLY")
RequestType = enum.Enum("RequestType", [f"REQUEST_TYPE_{name}" for name in REQUEST_TYPES])
LlmRequestType = enum.Enum("LlmRequestType", [f"LLMREQUEST_TYPE_{name}" for name in REQUEST_TYPES])
FinishReason = enum.Enum(
    "FinishReason", "NOT_FINISHED END_ID STOP_WORDS LENGTH TIMED_OUT CANCELLED", start=0
)


class Struct:
    """A C++ struct whose unset fields are None."""

    def __init__(self, **fields):
        vars(self).update(fields)

    def __getattr__(self, name):
        if name.startswith(("_", "py_")):
            raise AttributeError(name)


class Request(Struct):
    def __init__(
        self, input_token_ids, type=RequestType.REQUEST_TYPE_CONTEXT_AND_GENERATION, **fields
    ):
        super().__init__(input_token_ids=list(map(int, input_token_ids)), type=type, **fields)

    request_type = property(lambda self: self.type)
    num_input_tokens = property(lambda self: len(self.input_token_ids))


class ContextPhaseParams(Struct):
    def __init__(self, first_gen_tokens, req_id, opaque_state, draft_tokens, *more):
        super().__init__(
            first_gen_tokens=first_gen_tokens, req_id=req_id, draft_tokens=draft_tokens
        )


class ExecutorSamplingConfig(Struct):
    temperature = top_k = top_p = seed = None


class SamplingConfig(Struct):
    """Holds each parameter as a list of one value."""

    def __init__(self, config):
        super().__init__(**{key: [v] for key, v in vars(config).items() if v is not None})
        self.beam_width = 1


def has_state(*states):
    return property(lambda request: request.state in states)


class LlmRequest:
    is_dummy_request = is_child = False
    seq_slot = lora_task_id = cache_salt = cache_salt_id = context_phase_params = end_id = None
    draft_tokens = multimodal_hashes = multimodal_positions = multimodal_lengths = None
    guided_decoding_params = encoder_output_len = None
    llm_request_type = LlmRequestType.LLMREQUEST_TYPE_CONTEXT_AND_GENERATION
    decoding_iter = context_current_position = prepopulated_prompt_len = 0
    estimated_reusable_tokens = 0
    global_steady_clock_offset = None

    def __init__(self, input_tokens, is_streaming, **fields):
        vars(self).update(fields)
        self.streaming, self._tokens = is_streaming, list(input_tokens)
        self.prompt_len = self.orig_prompt_len = self._num_sent = len(input_tokens)
        self._chunk_size, self._finish_reason = self.prompt_len, FinishReason.NOT_FINISHED
        is_remote = self.llm_request_type == LlmRequestType.LLMREQUEST_TYPE_GENERATION_ONLY
        self.state = State.DISAGG_GENERATION_INIT if is_remote else State.CONTEXT_INIT

    is_context_init_state = has_state(State.CONTEXT_INIT)
    is_encoder_init_state = has_state(State.ENCODER_INIT)
    is_finished = is_generation_complete_state = has_state(State.GENERATION_COMPLETE)
    is_generation_to_complete_state = has_state(State.GENERATION_TO_COMPLETE)
    is_generation_in_progress_state = has_state(
        State.GENERATION_IN_PROGRESS,
        State.GENERATION_TO_COMPLETE,
        State.DISAGG_GENERATION_TRANS_COMPLETE,
    )
    is_disagg_generation_init_state = has_state(State.DISAGG_GENERATION_INIT)
    is_disagg_generation_transmission_complete = has_state(State.DISAGG_GENERATION_TRANS_COMPLETE)
    is_disagg_generation_transmission_in_progress = has_state(
        State.DISAGG_GENERATION_TRANS_IN_PROGRESS
    )
    is_context_only_request = is_disagg_context_transmission_state = has_state()
    is_disagg_context_complete_state = has_state()
    state_value = property(lambda self: self.state.value)
    max_beam_num_tokens = property(lambda self: len(self._tokens))
    num_draft_tokens = property(lambda self: len(self.draft_tokens or ()))
    context_remaining_length = property(
        lambda self: self.prompt_len - self.context_current_position
    )
    is_first_context_chunk = property(lambda self: self.context_current_position == 0)
    is_last_context_chunk = property(lambda self: self._chunk_size >= self.context_remaining_length)

    @property
    def context_chunk_size(self):
        return self._chunk_size

    @context_chunk_size.setter
    def context_chunk_size(self, size):
        self._chunk_size = min(size, self.context_remaining_length)

    def move_to_next_context_chunk(self):
        self.context_current_position += self._chunk_size
        self._chunk_size = 0

    def get_tokens(self, beam):
        return list(self._tokens)

    def get_tokens_range(self, beam, start, end):
        return self._tokens[start:end]

    def get_num_tokens(self, beam):
        return len(self._tokens)

    def get_last_tokens(self, beam):
        return self._tokens[-1]

    def add_new_token(self, token, beam):
        self._tokens.append(token)

    def get_beam_width_by_iter(self, for_next_iteration=False):
        return 1

    def has_draft_tokens(self):
        return bool(self.draft_tokens)

    def set_prepopulated_prompt_len(self, length, tokens_per_block):
        self.prepopulated_prompt_len = length

    def will_complete_next_iteration(self):
        return len(self._tokens) - self.orig_prompt_len + 1 >= self.max_new_tokens

    def set_finished_reason(self, reason, beam):
        self._finish_reason = reason

    def finish_by_reason(self, reason):
        self.state, self._finish_reason = State.GENERATION_COMPLETE, reason

    def create_serialized_result(self, use_fast_logits, rank):
        tokens = self._tokens[self._num_sent :]
        if not (self.is_finished or (self.streaming and tokens)):
            return b"", False
        self._num_sent = len(self._tokens)
        num_generated = len(self._tokens) - self.orig_prompt_len
        result = Struct(
            output_token_ids=[tokens],
            finish_reasons=[self._finish_reason],
            sequence_index=0,
            is_sequence_final=self.is_finished,
            decoding_iter=self.decoding_iter,
            avg_decoded_tokens_per_iter=num_generated / max(self.decoding_iter, 1),
        )
        return pickle.dumps(result), self.is_finished


def add_new_tokens_to_requests(requests, tokens, beam):
    for request, token in zip(requests, tokens, strict=True):
        request.add_new_token(token, beam)


class ReqIdsSet(set):
    insert, erase = set.add, set.discard


def is_schedulable(request):
    return State.CONTEXT_INIT.value <= request.state_value < State.GENERATION_TO_COMPLETE.value


class CapacityScheduler(Struct):
    """The KV pool is never full in these tests, so only the number of requests is limited."""

    def __call__(self, requests, *managers):
        admitted = [r for r in requests if is_schedulable(r) or r.is_disagg_generation_init_state]
        admitted = admitted[: self.max_num_requests]
        remote = [request for request in admitted if request.is_disagg_generation_init_state]
        return list(filter(is_schedulable, admitted)), remote, []


class MicroBatchScheduler:
    def __init__(self, chunking_config, max_num_tokens):
        self._chunk_unit = chunking_config and chunking_config.chunk_unit_size

    def __call__(self, requests, inflight_ids, max_batch_size, max_num_tokens):
        context, generation = [], []
        requests = [r for r in requests if r.request_id not in inflight_ids][:max_batch_size]
        # As in the C++, prefill chunks get only the tokens that decoding requests leave.
        for request in sorted(requests, key=lambda request: request.is_context_init_state):
            num_tokens = 1 + request.num_draft_tokens
            if request.is_context_init_state:
                num_tokens = request.context_remaining_length
                if self._chunk_unit and num_tokens > max_num_tokens:
                    num_tokens = max_num_tokens - max_num_tokens % self._chunk_unit
                request.context_chunk_size = num_tokens
            if not 0 < num_tokens <= max_num_tokens:
                break
            max_num_tokens -= num_tokens
            (context if request.is_context_init_state else generation).append(request)
        return sorted(context, key=lambda request: request.is_last_context_chunk), generation


class KvPoolV1(Stub):
    num_pools, max_blocks_per_seq, max_num_blocks = 1, 4, NUM_BLOCKS

    def __init__(self, **options):
        self.allocations = {}

    def get_block_pool_pointers(self):
        return torch.zeros(0)

    get_block_scale_pool_pointers = get_layer_to_pool_mapping = get_block_pool_pointers

    def get_kv_cache_stats(self):
        counts = dict.fromkeys(("reused_blocks", "missed_blocks", "allocated_bytes"), 0)
        return Struct(free_num_blocks=NUM_BLOCKS, max_num_blocks=NUM_BLOCKS, **counts)

    def add_sequence_batch(self, sequences, requests):
        for request_id, num_tokens, _ in sequences:
            self.allocations[request_id] = KvAllocation(num_tokens)

    def add_token(self, request_id):
        self.allocations[request_id].capacity += 1

    def rewind_kv_cache(self, request_id, num_tokens):
        allocation = self.allocations[request_id]
        allocation.set_capacity(allocation.capacity - num_tokens)

    def remove_sequence(self, request_id, *options):
        self.allocations.pop(request_id, None)


class KvCacheV2(KvAllocation, Stub):
    is_active, num_committed_tokens = False, 0

    def resume(self, stream):
        self.is_active = True
        return True

    def resize(self, capacity, history_length=None):
        if capacity is not None:
            if capacity < (history_length or 0):
                raise RuntimeError(f"KV overflow: history {history_length}, capacity {capacity}")
            self.set_capacity(capacity)
        return True

    def __bool__(self):
        return True


class KvPoolV2(Stub):
    def __init__(self, config, **options):
        self.layer_grouping = [list(range(len(config.layers)))]

    def create_kv_cache(self, *args, **kwargs):
        return KvCacheV2()

    def clamp_max_seq_len_for_mem(self, batch_size, max_seq_len):
        return max_seq_len

    def get_layer_group_id(self, *args):
        return 0

    def get_page_stride(self, *args):
        return 1

    def get_page_index_upper_bound(self, *args):
        return NUM_BLOCKS

    get_mem_pool_base_address, get_page_index_scale = get_layer_group_id, get_page_stride


class IndexMapper:
    """The request slots of KV cache manager V2."""

    def __init__(self, capacity, max_beam_width):
        self._free_indices, self._indices = list(range(capacity)), {}

    def size(self):
        return len(self._indices)

    def num_free_slots(self):
        return len(self._free_indices)

    def add_new_sequence(self, request_id):
        return self._indices.setdefault(request_id, self._free_indices.pop())

    def get_index(self, request_id):
        return self._indices[request_id]

    def remove_sequence(self, request_id):
        self._free_indices.append(self._indices.pop(request_id))

    def get_copy_index(self, request_ids, num_contexts, beam_width):
        return torch.tensor([self._indices[request_id] for request_id in request_ids])


def install_mocks():
    def define_bindings(suffix, **attributes):
        define_module(f"tensorrt_llm.bindings{suffix}", **attributes)

    define_bindings(
        "",
        LlmRequestState=LlmRequestState,
        SamplingConfig=SamplingConfig,
        steady_clock_now=lambda: SimpleNamespace(total_seconds=time.monotonic),
    )
    define_bindings(".BuildInfo", ENABLE_MULTI_DEVICE=True)
    define_bindings(
        ".executor",
        ContextPhaseParams=ContextPhaseParams,
        FinishReason=FinishReason,
        OutputConfig=Struct,
        Request=Request,
        RequestType=RequestType,
        SamplingConfig=ExecutorSamplingConfig,
        deserialize_result=pickle.loads,
    )
    define_bindings(
        ".internal.algorithms",
        CapacityScheduler=CapacityScheduler,
        MicroBatchScheduler=MicroBatchScheduler,
    )
    define_bindings(
        ".internal.batch_manager",
        ContextChunkingConfig=lambda policy, size: Struct(chunk_unit_size=size),
        KVCacheManager=KvPoolV1,
        add_new_tokens_to_requests=add_new_tokens_to_requests,
        LlmRequest=LlmRequest,
        LlmRequestType=LlmRequestType,
        ReqIdsSet=ReqIdsSet,
    )
    define_bindings(".internal.batch_manager.kv_cache_manager_v2_utils", IndexMapper=IndexMapper)
    define_bindings(".internal.batch_manager.kv_cache_manager_v2", KVCacheManager=KvPoolV2)
