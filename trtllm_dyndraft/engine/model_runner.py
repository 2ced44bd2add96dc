"""Runs one step on the device: draft, target forward pass, verification and KV updates."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trtllm_dyndraft import ops
from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.core.shapes import BudgetOptions
from trtllm_dyndraft.engine.cuda_graphs import (
    CUDAGraphPool,
    DecodeCUDAGraphRunner,
    PrefillCUDAGraphRunner,
)
from trtllm_dyndraft.engine.device import DeviceTimer
from trtllm_dyndraft.engine.guided_decoder import GuidedDecoder
from trtllm_dyndraft.engine.limits import EngineLimits
from trtllm_dyndraft.engine.prompt_logprobs import PromptLogprobs, compute_prompt_logprobs
from trtllm_dyndraft.engine.scheduler import (
    PrefillChunk,
    RunningRequest,
    ScheduledBatch,
    SchedulerOutput,
)
from trtllm_dyndraft.layers.kv_cache import PagedKVCache
from trtllm_dyndraft.models.decoder import Decoder
from trtllm_dyndraft.ops.metadata import AttentionMetadata, DraftTree, QueryGroup
from trtllm_dyndraft.ops.transfer import copy_to_device
from trtllm_dyndraft.sampling.sampler import NodeLogprobs, Sampler
from trtllm_dyndraft.sampling.state import NewRequestData
from trtllm_dyndraft.spec.calibration import Calibrator
from trtllm_dyndraft.spec.draft_tree import DraftFactory
from trtllm_dyndraft.spec.drafters.base import Drafter
from trtllm_dyndraft.spec.request_table import RequestTable
from trtllm_dyndraft.spec.step_descriptor import StepDescriptor
from trtllm_dyndraft.spec.synthetic import SyntheticAcceptance
from trtllm_dyndraft.spec.verifier import VerifiedDraft, Verifier

_UNLIMITED_DRAFT_TOKENS = 1 << 30


@dataclass(slots=True)
class PrefillInputs:
    """A step's prompt tokens, which follow its trees in the packed batch."""

    group: QueryGroup
    tokens: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    pending_indices: Tensor  # [tokens] from `Drafter.reserve_pending_states`
    needs_final_states: bool = False
    final_states: Tensor | None = None  # [tokens, hidden] set by `execute_step` if needed


@dataclass(slots=True)
class ModelRunnerOutput:
    """A step's results in host memory. They are valid once `timer.wait_elapsed_ms` has returned."""

    timer: DeviceTimer
    used_cuda_graph: bool
    packed_output: Tensor  # see `VerifyOutput`
    acceptance_histogram: Tensor | None  # `Outcome.acceptance_probs`
    logprobs: NodeLogprobs | None  # [requests, max_depth + 1, ...], if a request asks for them
    expected_acceptance: Tensor | None  # [max_depth], with enable_iter_perf_stats
    prompt_logprobs: PromptLogprobs | None


class ModelRunner:
    """Owns the models and all device state. Only a guided step waits for the device."""

    def __init__(self, config: EngineConfig, target: Decoder, drafter: Drafter) -> None:
        spec, device, model_config = config.speculative_config, target.device, target.config
        self.target, self.drafter, self.device = target, drafter, device
        self.limits = limits = EngineLimits.from_config(config, drafter)
        self.page_size = config.kv_cache_config.tokens_per_block
        self._reports_expected_acceptance = config.enable_iter_perf_stats

        num_slots, vocab_size = limits.num_request_slots + 1, model_config.vocab_size
        max_pages = -(-(target.max_seq_len + limits.max_lookahead_tokens) // self.page_size)
        self.table = table = RequestTable(num_slots, target.max_seq_len, max_pages, device)
        drafter.allocate_buffers(table, limits.max_num_tokens)
        self._kv_cache = PagedKVCache(
            model_config.num_layers,
            model_config.num_kv_heads,
            model_config.head_dim,
            target.dtype,
            device,
        )
        self.kv_caches = (self._kv_cache, *drafter.kv_caches)

        method = spec.rejection_sample_method if spec else "match"
        self.sampler = Sampler(
            num_slots,
            vocab_size,
            device,
            "match" if method == "synthetic" else method,
            config.float64_noise,
        )
        self.synthetic = None
        if rates := spec and spec.synthetic_acceptance_rates:
            self.synthetic = SyntheticAcceptance(
                rates, num_slots, limits.max_draft_len, target.max_seq_len, vocab_size, device
            )
        self.calibrator = Calibrator(num_slots, device)
        self._draft_factory = DraftFactory(table, self.sampler, self.calibrator)
        self._verifier = Verifier(table, self.sampler, self.synthetic)
        self._guided_decoder = GuidedDecoder(limits, device)
        # All graphs write their logits here, so that logprobs can be computed after a replay.
        self._logits = target.embedding.new_empty(limits.max_verified_tokens, vocab_size)

        self.warmed_up_budgets: set[BudgetOptions | None] = set()
        self._graph_pool = pool = CUDAGraphPool(device)
        self.decode_graphs = DecodeCUDAGraphRunner(pool, table, limits)
        self.prefill_graphs = PrefillCUDAGraphRunner(pool, table, limits)

    @property
    def supports_cuda_graphs(self) -> bool:
        return self.device.type == "cuda"

    @property
    def bytes_per_page(self) -> int:
        return self.page_size * sum(cache.bytes_per_token for cache in self.kv_caches)

    def allocate_kv_caches(self, num_pages: int) -> None:
        """Allocate the target's and the drafter's KV. It must precede every graph capture."""
        self.num_pages = num_pages
        for cache in self.kv_caches:
            cache.allocate_tensor(num_pages, self.page_size)

    def capture_decode_graph(self, step: StepDescriptor) -> None:
        """Capture `step` on padding inputs, unless it has a graph."""
        if step not in self.decode_graphs.graphs:
            inputs = self.fill_padding(self.decode_graphs.get_inputs(step))
            self.decode_graphs.capture_graph(step, partial(self.execute_step, step, inputs))

    def fill_padding[T: (Tensor, np.ndarray)](self, inputs: T) -> T:
        """Fill the `inputs` of `execute_step` with padding, which changes no request."""
        inputs[0], inputs[1] = self.table.padding_slot, self.limits.max_num_tokens
        return inputs

    def update_states(self, scheduler_output: SchedulerOutput) -> None:
        """Apply the scheduler's changes to the device tables."""
        new_requests, page_table_updates, released_slots, new_pages = scheduler_output
        for slot in released_slots:
            self.drafter.remove_request(slot)
        if new_requests:
            self._add_requests(new_requests)
        if page_table_updates:
            self.table.map_pages(page_table_updates)
        if new_pages:
            for cache in self.kv_caches:
                cache.init_pages(new_pages)

    def launch_step(self, batch: ScheduledBatch, step: StepDescriptor) -> ModelRunnerOutput:
        """Queue one step, as a graph replay if `step` has a graph and `batch` has no prefill."""
        drafter, shape, num_decoding = self.drafter, step.shape, len(batch.decoding)
        use_graph = not batch.chunks and step in self.decode_graphs.graphs
        if any(request.grammar_matcher for request, _ in batch.decoding):
            step = step._replace(is_guided=True)
            if use_graph:  # On first use, so that start-up does not capture every shape twice.
                self.capture_decode_graph(step)
            self._guided_decoder.prepare_step(batch.decoding, step)
        inputs = self.fill_padding(np.empty((2, shape.batch_size), np.int64))
        inputs[0, :num_decoding] = [allocation.slot for _, allocation in batch.decoding]
        drafter.prepare_step(shape.draft_len, batch.num_prefill_tokens + num_decoding)
        prefill = None
        if batch.chunks:
            prefill = self._prepare_prefill(batch.chunks, shape.num_target_tokens)
        if not shape.draft_len:
            inputs[1, :num_decoding] = drafter.reserve_pending_states(inputs[0, :num_decoding])

        timer = DeviceTimer(self.device)
        device_inputs = copy_to_device(inputs, self.device)
        if use_graph:
            verified = self.decode_graphs.replay_graph(step, device_inputs)
        else:
            verified = self.execute_step(step, device_inputs, prefill)

        logprobs = expected = None
        top_ns = [r.params.logprobs for r, _ in batch.decoding if r.params.logprobs is not None]
        if top_ns:
            logprobs = self._verifier.compute_logprobs(verified, max(top_ns))
        if self._reports_expected_acceptance and shape.draft_len:
            expected = self._verifier.compute_expected_acceptance(verified)
        verify_output, histogram = verified.verify_output, verified.draft.acceptance_histogram
        self.sampler.update_token_history(verified.tree.group.slots, verify_output.emitted_tokens)
        output = ModelRunnerOutput(
            timer,
            use_graph,
            _copy_to_host(verify_output.packed_output),
            None if histogram is None else _copy_to_host(histogram),
            None if logprobs is None else NodeLogprobs._make(map(_copy_to_host, logprobs)),
            None if expected is None else _copy_to_host(expected),
            compute_prompt_logprobs(
                batch, prefill.final_states if prefill else None, verified, self.target.lm_head
            ),
        )
        timer.stop()
        if step.is_guided:
            self._guided_decoder.record_output(timer, output.packed_output)
        return output

    def execute_step(
        self, step: StepDescriptor, inputs: Tensor, prefill: PrefillInputs | None = None
    ) -> VerifiedDraft:
        """Run the device work of a step, eagerly or under graph capture.

        `inputs` is [2, batch_size]: each request's slot, and its pending index at draft length 0.
        """
        table, drafter, draft_len = self.table, self.drafter, step.shape.draft_len
        slots, pending_indices = inputs
        requests = ops.gather_requests(slots, table.request_state, table.tokens)
        factory, guided_decoder = self._draft_factory, self._guided_decoder
        if step.is_guided:
            factory = factory.with_proposals(guided_decoder.get_proposals(step))
        if draft_len:
            draft = drafter.propose_draft(requests, step, factory)
        else:
            draft = factory.create_draft(requests, step, num_levels=0)
        tree = draft.build_tree()
        if step.is_guided:
            self._graph_pool.call_eagerly(partial(guided_decoder.download_tree, tree))

        num_nodes = len(tree.tokens)
        tokens, metadata = self._pack_tokens(tree, prefill)
        if prefill and (replay_graph := self.prefill_graphs.find_graph(len(tokens))):
            hidden, aux_hidden_states = replay_graph(tokens, metadata)
        else:
            num_outputs = None if prefill and prefill.needs_final_states else num_nodes
            hidden, aux_hidden_states = self.forward_target(tokens, metadata, num_outputs)
        if prefill and prefill.needs_final_states:
            prefill.final_states = hidden[num_nodes:]
        logits = self.target.lm_head(hidden[:num_nodes], out=self._logits[:num_nodes])
        if step.is_guided:
            self._graph_pool.call_eagerly(partial(guided_decoder.mask_logits, logits))

        verified = self._verifier.verify_draft(draft, tree, logits)
        verify_output = verified.verify_output
        if draft.has_branches:
            ops.compact_kv(self._kv_cache.tensor, table.page_table, tree.group, verify_output.paths)
        draft.update_calibration(verify_output)

        if draft_len:
            drafter.extend_draft_kv(aux_hidden_states[:num_nodes], verified)
        else:
            drafter.write_pending_states(
                pending_indices, aux_hidden_states[:num_nodes], verify_output.accepted_cache_index
            )
        if prefill:
            drafter.write_pending_states(
                prefill.pending_indices, aux_hidden_states[num_nodes:], prefill.positions
            )
        return verified

    def forward_target(
        self, tokens: Tensor, metadata: AttentionMetadata, num_outputs: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the final states of at least `num_outputs` tokens, and the drafter's inputs."""
        reads_final_states = self.drafter.reads_final_states
        hidden, aux_hidden_states = self.target.forward(
            tokens,
            self._kv_cache.tensor,
            metadata,
            self.drafter.aux_layer_ids,
            None if reads_final_states else num_outputs,
        )
        return hidden, hidden if reads_final_states else aux_hidden_states

    def _add_requests(self, new_requests: list[RunningRequest]) -> None:
        states, request_data = [], []
        for request, allocation in new_requests:
            length, max_draft_len = len(request.token_ids), request.params.max_draft_len
            first_draft_position = length if self.drafter.needs_prefill else 0
            if max_draft_len is None or max_draft_len > _UNLIMITED_DRAFT_TOKENS:
                max_draft_len = _UNLIMITED_DRAFT_TOKENS
            states.append((length - 1, request.max_len - 1, first_draft_position, max_draft_len))
            request_data.append(
                NewRequestData(
                    allocation.slot,
                    request.params,
                    request.seed,
                    request.sample_index,
                    request.token_ids,
                    request.prompt_len,
                    request.banned_ids,
                )
            )
        slots = copy_to_device(np.array([data.slot for data in request_data]), self.device)
        if self.synthetic:
            max_len = max(request.max_len for request, _ in new_requests)
            self.synthetic.add_requests(slots, request_data, max_len)
        self.table.add_requests(slots, [data.token_ids for data in request_data], np.array(states))
        self.sampler.add_requests(request_data)
        self.calibrator.add_requests(slots)
        self.drafter.add_requests(slots)

    def _prepare_prefill(self, chunks: list[PrefillChunk], num_tree_tokens: int) -> PrefillInputs:
        slots, num_past, end = np.array([(c.slot, c.start, c.end) for c in chunks]).T
        lengths = end - num_past
        starts, token_slots = lengths.cumsum() - lengths, slots.repeat(lengths)
        tokens = np.concatenate([c.request.token_ids[c.start : c.end] for c in chunks])
        positions = np.arange(len(tokens)) + (num_past - starts).repeat(lengths)
        pending_indices = self.drafter.reserve_pending_states(token_slots)
        per_chunk = np.stack([slots, num_tree_tokens + starts, lengths, num_past])
        per_token = np.stack([tokens, token_slots, positions, pending_indices])
        chunk_slots, query_start, query_len, num_past = copy_to_device(per_chunk, self.device)
        group = QueryGroup(chunk_slots, query_start, query_len, num_past, int(lengths.max()))
        prefill = PrefillInputs(group, *copy_to_device(per_token, self.device))
        prefill.needs_final_states = any(chunk.request.needs_prompt_logprobs for chunk in chunks)
        return prefill

    def _pack_tokens(
        self, tree: DraftTree, prefill: PrefillInputs | None
    ) -> tuple[Tensor, AttentionMetadata]:
        tokens, slots, positions, index = tree.tokens, tree.slots, tree.positions, tree.cache_index
        groups: tuple[QueryGroup, ...] = (tree.group,)
        if prefill:
            tokens, slots = torch.cat([tokens, prefill.tokens]), torch.cat([slots, prefill.slots])
            positions, index = (torch.cat([x, prefill.positions]) for x in (positions, index))
            groups += (prefill.group,)
        return tokens, AttentionMetadata(self.table.page_table, slots, positions, index, groups)


def _copy_to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)
