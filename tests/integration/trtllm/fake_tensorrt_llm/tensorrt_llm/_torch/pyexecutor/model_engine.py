"""Warm-up, and the forward pass, which verifies and then drafts at one length."""

from types import SimpleNamespace

from tensorrt_llm import LAYOUT
from tensorrt_llm._torch.pyexecutor.cuda_graph_runner import CUDAGraphRunner
from tensorrt_llm._torch.pyexecutor.engine.runners.decoder import graphs, runner
from tensorrt_llm._torch.speculative.interface import SpecMetadata
from tests.integration.trtllm.simulation.gpu import GPU
from tests.integration.trtllm.simulation.toy_model import predict_token

NUM_DRAFT_PASSES = {"PARD": 1, "DFLASH": 1, "SA": 0}
"""The other modes run one pass for each draft token."""


class PyTorchModelEngine:
    is_warmup = False

    def __init__(self, llm_args, dist):
        GPU.load_model(llm_args.model)
        self.llm_args, self.dist, self.model = llm_args, dist, SimpleNamespace(spec_worker=None)
        self.spec_config = spec_config = llm_args.speculative_config
        if spec_config and spec_config.decoding_type == "MTP":
            spec_config._num_heads = num_heads = GPU.config.num_mtp_heads
            max_draft_len = spec_config.max_draft_len or num_heads
            is_vanilla = spec_config.spec_dec_mode.name == "MTP"
            spec_config.max_draft_len = (
                min(max_draft_len, num_heads) if is_vanilla else max_draft_len
            )
        self.max_draft_len = spec_config.max_draft_len if spec_config else 0
        self.max_seq_len = llm_args.max_seq_len or 2048
        self.get_tokens_per_step = (
            spec_config.get_runtime_tokens_per_gen_step if spec_config else lambda draft_len: 1
        )
        self.cuda_graph_runner = CUDAGraphRunner(
            llm_args, self.get_tokens_per_step, self.max_draft_len, dist
        )
        self.spec_metadata = SpecMetadata(llm_args, self.max_draft_len)
        if LAYOUT != "decoder_graphs":
            self.runtime_draft_len = self.max_draft_len

    if LAYOUT == "model_engine":
        _get_graphs_to_capture = graphs.GraphLister._get_graphs_to_capture

        def _capture_generation_cuda_graphs(self, resource_manager):
            self._record_graphs()
            self.runtime_draft_len = GPU.record["graphs"][0][1]  # The smallest is captured last.

    def warmup(self, kv_cache_manager):
        self.cuda_graph_runner.padding_dummy_requests = {}
        if self.cuda_graph_runner.enabled:
            self._capture_graphs(kv_cache_manager)
            self.cuda_graph_runner.preallocate_padding_dummies(kv_cache_manager)

    def _capture_graphs(self, kv_cache_manager):
        if LAYOUT == "model_engine":
            self._capture_generation_cuda_graphs(kv_cache_manager)
            assert self.runtime_draft_len == self.max_draft_len, "the last warm-up step fails"
        else:
            self._record_graphs()

    def _record_graphs(self):
        graph_runner, lister = self.cuda_graph_runner, self
        if LAYOUT != "model_engine":
            is_newest = LAYOUT == "decoder_graphs"
            lister_class = graphs.DecoderCudaGraphs if is_newest else runner.DecoderRunner
            lister = lister_class(graph_runner, self.max_draft_len)
        shapes = sorted(lister._get_graphs_to_capture(graph_runner.supported_batch_sizes))
        assert all(other == shapes for other in self.dist.allgather(shapes)), "deadlock in capture"
        for size, draft_len in shapes:
            assert size * self.get_tokens_per_step(draft_len) <= self.llm_args.max_num_tokens
            assert size in graph_runner.supported_batch_sizes
            graph_runner.graphs.add((size, draft_len))
            graph_runner.replay((size, draft_len), {})
        GPU.record["graphs"] = shapes

    def forward(self, batch, kv_cache_manager, draft_len):
        """Launch a step. Return each sampled request's new tokens and next draft tokens."""
        graph_runner = self.cuda_graph_runner
        num_padding = graph_runner._get_padded_batch(batch, kv_cache_manager, draft_len)
        if key := graph_runner.find_graph_key(batch, draft_len):
            graph_runner.replay(key, {})
        GPU.start_step(draft_len)
        outputs = {}
        for request in batch.all_requests():
            allocation = kv_cache_manager.kv_cache_map[request.py_request_id]
            if output := self._run_request(request, allocation, draft_len):
                outputs[request] = output
        assert GPU.step["num_tokens"] <= self.llm_args.max_num_tokens, "too many tokens in a step"
        if draft_len:
            mode = self.spec_config.spec_dec_mode.name
            GPU.step["num_draft_passes"] = NUM_DRAFT_PASSES.get(mode, draft_len)
        GPU.launch_step(self.dist, is_graph=bool(key), is_warmup=self.is_warmup)
        del batch.generation_requests[len(batch.generation_requests) - num_padding :]
        return outputs

    def _run_request(self, request, allocation, draft_len):
        is_prefill, width = (
            not request.is_generation_in_progress_state,
            self.get_tokens_per_step(draft_len),
        )
        if is_prefill:
            position = request.context_current_position
            tokens = request.tokens[position : position + request.context_chunk_size]
        else:
            assert len(request.py_draft_tokens) == width - 1
            host_inputs = len(request.tokens) - 1, request.tokens[-1:] + request.py_draft_tokens
            position, tokens = request.device_inputs or host_inputs
            tokens = (tokens + [0] * width)[:width]
        allocation.record_write(position + len(tokens))
        states = GPU.run_target(request, position, tokens, is_prefill=is_prefill)
        if request.is_dummy or position + len(tokens) < request.orig_prompt_len:
            return None
        drafts = [] if is_prefill else tokens[1 : 1 + draft_len]
        if is_prefill:
            position, states = position + len(tokens) - 1, states[-1:]
        if GPU.config.target_probs:
            new_tokens, next_drafts = self.spec_metadata.sample_step(request, drafts, draft_len)
        else:
            new_tokens = list(map(predict_token, states))
            num_accepted = [*map(int.__eq__, drafts, new_tokens), False].index(False)
            new_tokens = new_tokens[: num_accepted + 1]
            next_drafts = GPU.draft_block(
                request.py_request_id, position + len(new_tokens), new_tokens[-1], draft_len
            )
        position += len(new_tokens)
        if draft_len:  # The drafter writes KV for each draft token but the last.
            allocation.record_write(position + draft_len - 1)
        request.device_inputs = position, new_tokens[-1:] + next_drafts
        return new_tokens, (next_drafts + [0] * width)[: width - 1]
