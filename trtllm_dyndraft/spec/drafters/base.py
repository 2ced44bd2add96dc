"""The drafter interface, and the registry from config class to drafter."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod

import numpy as np
from torch import Tensor

from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.config.speculative import DecodingBaseConfig
from trtllm_dyndraft.layers.kv_cache import PagedKVCache
from trtllm_dyndraft.layers.quantization.fp8 import Fp8LinearMethod
from trtllm_dyndraft.models.config import DecoderConfig
from trtllm_dyndraft.models.decoder import Decoder
from trtllm_dyndraft.ops.decode_step import DecodeBatch
from trtllm_dyndraft.spec.draft_tree import Draft, DraftFactory
from trtllm_dyndraft.spec.pending_hidden_states import PendingBatch, PendingHiddenStates
from trtllm_dyndraft.spec.request_table import RequestTable
from trtllm_dyndraft.spec.step_descriptor import StepDescriptor
from trtllm_dyndraft.spec.verifier import VerifiedDraft


class Drafter:
    """The drafter interface. `Drafter(max_draft_len=0)` disables speculation.

    `propose_draft`, `extend_draft_kv` and `write_pending_states` run inside CUDA graphs, so they
    must not read device values on the host or change host state.
    """

    # Inputs from the target.
    aux_layer_ids: tuple[int, ...] = ()  # the layers whose outputs it reads, concatenated
    reads_final_states = False  # whether it reads the final hidden states instead
    aux_hidden_size = 0  # the width of what it reads
    needs_prefill = False  # whether it cannot draft in the step that completes a prompt
    kv_caches: tuple[PagedKVCache, ...] = ()  # they share the target's page table
    # The maximum number of entries below a root that have neither KV nor a pending hidden state.
    # It is above 0 only if drafting itself writes the KV, so `max_draft_len=0` leaves any number.
    max_kv_lag = 0

    # Capabilities.
    supports_trees = False  # whether it can draft for a `Draft.beam_width` above 1
    max_draft_steps: int | None = None  # the forward passes per draft; None for `draft_len`
    is_quantized = False

    def __init__(self, max_draft_len: int) -> None:
        self.max_draft_len = max_draft_len

    def get_num_lookahead_tokens(self, draft_len: int, beam_width: int) -> int:
        """Return how many KV entries past a request's root `propose_draft` writes at most."""
        return 0

    def allocate_buffers(self, table: RequestTable, max_num_tokens: int) -> None:
        """Allocate the state whose size depends on the engine's limits. It is called once."""
        self._table = table

    def add_requests(self, slots: Tensor) -> None:
        """Reset the state of `slots` for new requests."""

    def remove_request(self, slot: int) -> None:
        """Drop the pending hidden states of a slot that is about to be reused."""

    def prepare_step(self, draft_len: int, num_tokens: int) -> None:
        """Flush the pending states if `draft_len > 0`, or if `num_tokens` more would not fit."""

    def reserve_pending_states(self, slots: np.ndarray) -> np.ndarray:
        """Return the `indices` for `write_pending_states` of tokens that belong to `slots`."""
        return slots

    def write_pending_states(
        self, indices: Tensor, aux_hidden_states: Tensor, positions: Tensor
    ) -> None:
        """Store the states of prompt tokens, or of the roots of a step at draft length 0."""

    def flush_pending_states(self) -> None:
        """Write the drafter's KV for all pending hidden states."""

    def propose_draft(
        self, requests: DecodeBatch, step: StepDescriptor, factory: DraftFactory
    ) -> Draft:
        """Return a draft of depth `step.shape.draft_len`, which is at least 1."""
        raise NotImplementedError

    def extend_draft_kv(self, aux_hidden_states: Tensor, verified: VerifiedDraft) -> None:
        """Write the drafter's KV for the accepted nodes of a step that drafted."""


class KVCacheDrafter(Drafter, ABC):
    """A drafter with a KV cache. Its prefill is deferred, so `draft_len=0` runs no forward pass."""

    needs_prefill = True

    def __init__(
        self, max_draft_len: int, target: Decoder, config: DecoderConfig, num_layers: int
    ) -> None:
        super().__init__(max_draft_len)
        self._dtype = target.dtype
        self._kv_cache = PagedKVCache(
            num_layers, config.num_kv_heads, config.head_dim, target.dtype, target.device
        )
        self.kv_caches = (self._kv_cache,)

    def allocate_buffers(self, table: RequestTable, max_num_tokens: int) -> None:
        super().allocate_buffers(table, max_num_tokens)
        self._pending = PendingHiddenStates(
            max_num_tokens, self.aux_hidden_size, self._dtype, table.device
        )

    def remove_request(self, slot: int) -> None:
        self._pending.discard_entries(slot)

    def prepare_step(self, draft_len: int, num_tokens: int) -> None:
        if draft_len or not self._pending.has_capacity(num_tokens):
            self.flush_pending_states()

    def reserve_pending_states(self, slots: np.ndarray) -> np.ndarray:
        return self._pending.reserve_entries(slots)

    def write_pending_states(
        self, indices: Tensor, aux_hidden_states: Tensor, positions: Tensor
    ) -> None:
        self._pending.write_entries(indices, aux_hidden_states, positions)

    def flush_pending_states(self) -> None:
        if self._pending.num_entries:
            self.prefill_draft_kv(self._pending.take_entries())

    @abstractmethod
    def extend_draft_kv(self, aux_hidden_states: Tensor, verified: VerifiedDraft) -> None: ...

    @abstractmethod
    def prefill_draft_kv(self, pending: PendingBatch) -> None:
        """Write the drafter's KV for `pending`, in one batch."""


@functools.singledispatch
def load_drafter(spec: DecodingBaseConfig, target: Decoder, dummy: bool, quantize: bool) -> Drafter:
    """Load the drafter of `type(spec)`. Add a kind with `@load_drafter.register(ConfigClass)`."""
    raise ValueError(f"the embedded engine has no drafter for decoding_type={spec.decoding_type!r}")


def create_drafter(config: EngineConfig, target: Decoder) -> Drafter:
    """Return the drafter that `config.speculative_config` selects."""
    spec = config.speculative_config
    if spec is None:
        return Drafter(max_draft_len=0)
    dummy = (spec.load_format or config.load_format) == "dummy"
    quantize = spec.quantize_drafter and Fp8LinearMethod.supports_weight(target.embedding)
    drafter = load_drafter(spec, target, dummy, quantize)
    drafter.is_quantized = quantize and isinstance(drafter, KVCacheDrafter)
    return drafter
