"""The maximum sizes for which an engine allocates its buffers."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.config.speculative import MAX_TREE_NODES
from trtllm_dyndraft.spec.drafters.base import Drafter

logger = logging.getLogger(__name__)

_MIN_VERIFIED_TOKENS = 4 * MAX_TREE_NODES  # Full trees fit even if max_batch_size is small.
_NUM_SPARE_SLOTS = 16


@dataclass(frozen=True)
class EngineLimits:
    max_batch_size: int
    max_num_tokens: int
    max_draft_len: int
    max_lookahead_tokens: int  # the KV entries that a step can write past a request's root
    num_spare_slots: int = 0  # for released requests that still have pending hidden states
    max_draft_kv_lag: int = 0  # `Drafter.max_kv_lag`

    @classmethod
    def from_config(cls, config: EngineConfig, drafter: Drafter) -> EngineLimits:
        """Lower `max_batch_size` until a batch at `max_draft_len` fits in `max_num_tokens`."""
        max_draft_len = drafter.max_draft_len
        if config.max_num_tokens <= max_draft_len:
            raise ValueError(
                f"max_num_tokens={config.max_num_tokens} cannot hold one request at "
                f"max_draft_len={max_draft_len}: raise it to {max_draft_len + 1} or more"
            )
        max_batch_size = min(config.max_batch_size, config.max_num_tokens // (max_draft_len + 1))
        if max_batch_size < config.max_batch_size and "max_batch_size" in config.model_fields_set:
            logger.warning(
                "max_num_tokens=%d holds only %d requests at max_draft_len=%d: raise it to reach "
                "max_batch_size=%d",
                config.max_num_tokens,
                max_batch_size,
                max_draft_len,
                config.max_batch_size,
            )
        # `get_beam_width` keeps draft_len * beam_width within MAX_TREE_NODES.
        num_chain_tokens = max(max_draft_len, drafter.get_num_lookahead_tokens(max_draft_len, 1))
        num_tokens = max(num_chain_tokens, MAX_TREE_NODES) if max_draft_len else 0
        reuses_draft_kv = config.kv_cache_config.enable_block_reuse and drafter.kv_caches
        return cls(
            max_batch_size,
            config.max_num_tokens,
            max_draft_len,
            num_tokens,
            _NUM_SPARE_SLOTS if reuses_draft_kv else 0,
            drafter.max_kv_lag,
        )

    @property
    def num_request_slots(self) -> int:
        return self.max_batch_size + self.num_spare_slots

    @property
    def max_verified_tokens(self) -> int:
        """The maximum number of tree nodes in one step."""
        num_chain_tokens = self.max_batch_size * (self.max_draft_len + 1)
        return min(max(num_chain_tokens, _MIN_VERIFIED_TOKENS), self.max_num_tokens)

    def validate_draft_len(self, draft_len: int) -> int:
        if not 0 <= draft_len <= self.max_draft_len:
            raise ValueError(
                f"draft_len={draft_len} must be from 0 to max_draft_len={self.max_draft_len}"
            )
        return draft_len
