"""The toy model as a TensorRT-LLM model. Its real speculative workers call these drafters."""

import datetime
import functools
import itertools
import sys
from types import SimpleNamespace

import tensorrt_llm.commands.serve
import torch
from tensorrt_llm._torch import speculative
from tensorrt_llm._torch.distributed import communicator
from tensorrt_llm._torch.models.modeling_utils import register_auto_model
from tensorrt_llm._torch.pyexecutor import _util, cuda_graph_runner, model_engine, model_loader
from tensorrt_llm._torch.pyexecutor.executor_request_queue import ExecutorRequestQueue
from tensorrt_llm._torch.pyexecutor.resource_manager import ResourceManagerType
from tensorrt_llm._torch.speculative import interface, suffix_automaton

from tests.integration.trtllm.simulation.gpu import GPU
from tests.integration.trtllm.simulation.ranks import Collectives
from tests.integration.trtllm.simulation.toy_model import VOCAB_SIZE, ToyConfig, predict_token
from tests.integration.trtllm.upstream_mocks.bindings import KvPoolV1, KvPoolV2, LlmRequestState
from tests.integration.trtllm.upstream_mocks.cuda import CUDAGraph
from tests.integration.trtllm.upstream_mocks.stubs import Stub

HIDDEN_SIZE = 8
Engine = model_engine.PyTorchModelEngine


def encode_tokens(tokens):
    """Return hidden states [len(tokens), HIDDEN_SIZE] that hold one token id each."""
    return torch.tensor(tokens, dtype=torch.float32)[:, None].repeat(1, HIDDEN_SIZE)


def compute_logits(hidden_states, probs):
    if probs:
        row = torch.tensor(probs + [0.0] * (VOCAB_SIZE - len(probs))).log()
        return row.repeat(len(hidden_states), 1)
    return 100.0 * torch.nn.functional.one_hot(hidden_states[:, 0].long(), VOCAB_SIZE)


def split_requests(input_ids, attn_metadata, kv_cache_manager):
    """Yield each request's id, first position and tokens, as an attention kernel reads them."""
    seq_lens = attn_metadata.seq_lens_cuda.tolist()
    kv_lens, tokens = attn_metadata.kv_lens_cuda.tolist(), iter(input_ids.tolist())
    allocations = getattr(kv_cache_manager, "kv_cache_map", None)
    allocations = allocations or kv_cache_manager.impl.allocations
    for request_id, seq_len, kv_len in zip(
        attn_metadata.request_ids, seq_lens, kv_lens, strict=False
    ):
        allocations[request_id].record_write(kv_len)
        yield request_id, kv_len - seq_len, list(itertools.islice(tokens, seq_len))


class ToyDrafter:
    """The attributes that the workers of EAGLE-3, MTP, Draft_Target, PARD and DFlash use."""

    lm_head = d2t = hidden_norm = None
    mask_token_id = 1
    _num_attn_layers = _num_kv_heads = _head_dim = 1
    fc = SimpleNamespace(weight=torch.zeros(1))

    def __init__(self, target, spec_config):
        self._target, self._mode = target, spec_config.spec_dec_mode.name
        self.model = self.draft_model_full = self
        self.mtp_layers = [functools.partial(self._run_mtp_layer, i) for i in range(8)]
        for layer in self.mtp_layers:
            layer.shared_head = self._run_mtp_head

    def __call__(self, input_ids, attn_metadata, **inputs):
        hidden_states = self._run_layer(input_ids, attn_metadata, int(self._mode != "PARD"))
        return hidden_states if self._mode == "PARD" else (hidden_states, hidden_states)

    def logits_processor(self, hidden_states, *args):
        return compute_logits(hidden_states, GPU.config.draft_probs)

    def embed_tokens(self, tokens):
        return encode_tokens(tokens.tolist())

    def apply_eagle3_fc(self, hidden_states):
        return hidden_states

    project_target_hidden = apply_eagle3_fc

    def _build_fused_kv_buffers(self):
        pass

    def precompute_context_kv(self, hidden_states, positions):
        return torch.zeros(2, len(positions), 1, 1, 1)

    def dflash_forward(self, noise_embedding, query_positions, **context):
        GPU.step["num_draft_passes"] += 1
        request_ids, tokens = self._target.request_ids[-len(query_positions) :], []
        last_tokens, positions = noise_embedding[:, 0, 0].int(), query_positions[:, 0]
        for row in zip(request_ids, positions.tolist(), last_tokens.tolist(), strict=True):
            tokens += [0, *GPU.draft_block(*row, query_positions.shape[1] - 1)]
        return encode_tokens(tokens)

    def _run_mtp_layer(self, index, input_ids, attn_metadata, **inputs):
        return self._run_layer(input_ids, attn_metadata, 1 + index)

    def _run_mtp_head(self, hidden_states, lm_head, attn_metadata, return_all_logits=False):
        if not return_all_logits:
            hidden_states = hidden_states[attn_metadata.seq_lens_cuda.cumsum(0) - 1]
        return self.logits_processor(hidden_states)

    def _run_layer(self, input_ids, attn_metadata, shift):
        """The KV entry at position p holds the token at position p + `shift`."""
        GPU.step["num_draft_passes"] += 1
        drafts, manager = [], self._target.draft_kv_cache_manager
        for request_id, position, tokens in split_requests(input_ids, attn_metadata, manager):
            for offset, token in enumerate(tokens):
                is_mask = self._mode == "PARD" and offset and token == self.mask_token_id
                token = drafts[-1] if is_mask else token
                drafts += GPU.run_drafter(request_id, position + shift + offset, [token])
        return encode_tokens(drafts)


class ToyForCausalLM(torch.nn.Module):
    def __init__(self, model_config, spec_config):
        super().__init__()
        self.model_config, self.config = model_config, model_config.pretrained_config
        self.requests, self.spec_worker, self.draft_config = {}, None, None
        if spec_config and spec_config.spec_dec_mode.use_one_engine():
            mode = spec_config.spec_dec_mode.name
            if not mode.startswith(("MTP", "SA")):
                self.draft_config = model_config
            self.drafter = ToyDrafter(self, spec_config)
            is_separate = interface.should_use_separate_draft_kv_cache(spec_config)
            self.spec_worker = speculative.get_spec_worker(
                spec_config, model_config, model_config.mapping, is_separate
            )

    @classmethod
    def get_model_defaults(cls, llm_args):
        return ToyConfig.load(llm_args.model).model_defaults

    def infer_max_seq_len(self):
        return self.config.max_position_embeddings

    def forward(self, input_ids, position_ids, attn_metadata, resource_manager, **inputs):
        spec_metadata, get_manager = (
            inputs.get("spec_metadata"),
            resource_manager.get_resource_manager,
        )
        manager = get_manager(ResourceManagerType.KV_CACHE_MANAGER)
        self.draft_kv_cache_manager = (
            get_manager(ResourceManagerType.DRAFT_KV_CACHE_MANAGER) or manager
        )
        self.request_ids, self.positions, states = attn_metadata.request_ids, [], []
        for index, (request_id, position, tokens) in enumerate(
            split_requests(input_ids, attn_metadata, manager)
        ):
            request = self.requests.get(request_id) or SimpleNamespace(
                py_request_id=0, is_dummy=True
            )
            assert request.is_dummy or position == position_ids[0, len(states)]
            is_prefill = index < attn_metadata.num_contexts
            states += GPU.run_target(request, position, tokens, is_prefill=is_prefill)
            self.positions.append(position + (len(tokens) - 1) * is_prefill)
        hidden_states = encode_tokens(list(map(predict_token, states)))
        logits = compute_logits(hidden_states, GPU.config.target_probs)
        if self.spec_worker is None:
            is_full = inputs["return_context_logits"]
            return logits if is_full else logits[attn_metadata.seq_lens_cuda.cumsum(0) - 1]
        is_last_stage = self.model_config.mapping.is_last_pp_rank()
        return (self.spec_worker if is_last_stage else self.spec_worker.skip_forward)(
            input_ids=input_ids,
            position_ids=position_ids,
            hidden_states=hidden_states,
            logits=logits[spec_metadata.gather_ids],
            attn_metadata=attn_metadata,
            spec_metadata=spec_metadata,
            draft_model=self.drafter,
            resource_manager=resource_manager,
        )

    def extend_suffix_automaton(self, batch_size, draft_len, *args):
        match_lens, draft_tokens, accepted_tokens, num_accepted = args[-4:]
        match_lens.fill_(1)
        # The kernel takes a data pointer, and writes rows of `draft_len` tokens.
        draft_tokens = draft_tokens.as_strided((batch_size, draft_len), (draft_len, 1))
        for row, count in enumerate(num_accepted.tolist()):
            position, token = self.positions[row] + count, int(accepted_tokens[row, count - 1])
            drafts = GPU.draft_block(self.request_ids[row], position, token, draft_len)
            draft_tokens[row] = torch.tensor(drafts)


def load_model(loader, checkpoint_dir, checkpoint_loader):
    GPU.load_model(checkpoint_dir)
    config = checkpoint_loader.load_config(
        checkpoint_dir, mapping=loader.mapping, spec_config=loader.spec_config
    )
    if loader.spec_config:
        speculative.update_spec_config_from_model_config(
            loader.spec_config, config.pretrained_config
        )
    model = ToyForCausalLM(config, loader.spec_config)
    suffix_automaton._sa_native = Stub(
        get_state_size=lambda max_seq_len: 1, invoke_extend_ngram=model.extend_suffix_automaton
    )
    return model, None


def run_forward(original, engine, scheduled_requests, *args, **kwargs):
    engine.model.requests = {r.py_request_id: r for r in scheduled_requests.all_requests()}
    outputs = original(engine, scheduled_requests, *args, **kwargs)
    if engine.is_warmup:
        GPU.record["graphs"] = sorted({key[:2] for key in engine.cuda_graph_runner.graphs})
    return outputs


def run_forward_step(original, engine, inputs, **options):
    """Run one step on the simulated GPU. During capture, also make the graph repeat it."""
    graph = CUDAGraph.current

    def run_step():
        GPU.start_step(engine.runtime_draft_len)
        outputs = original(engine, inputs, **options)
        GPU.launch_step(engine.mapping, is_graph=bool(graph), is_warmup=engine.is_warmup)
        return outputs

    if graph is None:
        return run_step()
    static_outputs = {}
    graph.function = lambda: static_outputs.update(run_step())
    return static_outputs


def fetch_requests(original, request_queue, timeout):
    items = original(request_queue, timeout)
    if items and timeout is None:
        GPU.wait_for_wave(lambda: len(items) + request_queue.request_queue.qsize())
        items += original(request_queue, datetime.timedelta(0))
    return items


class KvCacheTransceiver(Stub):
    """The generation server's side. A prompt's KV cache arrives at once."""

    kv_transfer_timeout_ms = None

    def request_and_receive_async(self, request):
        request.state = LlmRequestState.DISAGG_GENERATION_TRANS_COMPLETE

    def check_context_transfer_status(self, *args, **kwargs):
        return [], []

    def __bool__(self):
        return True


class Distributed(Collectives, communicator.MPIDist):
    pass


def wrap_method(owner, name, wrapper):
    setattr(owner, name, functools.partialmethod(wrapper_to_method, wrapper, getattr(owner, name)))


def wrapper_to_method(self, wrapper, original, *args, **kwargs):
    return wrapper(original, self, *args, **kwargs)


def install_mocks():
    register_auto_model("ToyForCausalLM")(ToyForCausalLM)
    model_loader.ModelLoader.load = load_model
    tensorrt_llm.llmapi.llm.get_device_count = torch.cuda.device_count
    communicator.MPIDist = Distributed
    cuda_graph_runner.make_weak_ref = lambda outputs: outputs
    model_engine.init_pp_comm = lambda mapping: None
    _util.create_kv_cache_transceiver = lambda *args: args[4] and KvCacheTransceiver()
    sys.modules[_util.KVCacheManagerV2.__module__].KVCacheManagerPy = KvPoolV2
    for manager_class in (_util.KVCacheManager, _util.KVCacheManagerV2):  # They read GPU memory.
        manager_class.check_invalid_values_in_kv_cache = lambda self, fill_with_zero=False: False
        manager_class.get_kv_cache_stats = lambda self: KvPoolV1().get_kv_cache_stats()
        manager_class._log_kv_cache_pool_lifecycle_mapping = lambda self: None
    wrap_method(Engine, "forward", run_forward)
    wrap_method(Engine, "_forward_step", run_forward_step)
    wrap_method(ExecutorRequestQueue, "get_from_request_queue", fetch_requests)
