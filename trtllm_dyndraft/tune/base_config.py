"""Validates the keys of a base config that `tune` reads. The server validates the others."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError

from trtllm_dyndraft.config.base import format_validation_error
from trtllm_dyndraft.config.engine import EngineConfig

logger = logging.getLogger(__name__)

_MIN_TYPO_SIMILARITY = 0.9


class _TunedKeys(BaseModel):
    max_batch_size: PositiveInt | None = None
    max_num_tokens: PositiveInt | None = None
    max_seq_len: PositiveInt | None = None
    tensor_parallel_size: PositiveInt | None = None
    pipeline_parallel_size: PositiveInt | None = None
    context_parallel_size: PositiveInt | None = None
    enable_chunked_prefill: bool = True
    cuda_graph_config: dict[str, Any] | None = None
    kv_cache_config: dict[str, Any] | None = None


def validate_base_config(
    base: Mapping[str, Any], source: str = "the base config"
) -> dict[str, Any]:
    """Return a copy in which quoted numbers and booleans are converted, as a server does."""
    known_keys = EngineConfig.get_known_keys()
    for key in sorted(base.keys() - known_keys):
        for nearest in difflib.get_close_matches(key.lower(), known_keys, 1, _MIN_TYPO_SIMILARITY):
            logger.warning("The base config's %r is copied as it is: is it %r?", key, nearest)
    try:
        EngineConfig.reject_boolean_numbers(base)
        return {**base, **_TunedKeys.model_validate(base).model_dump(exclude_unset=True)}
    except ValueError as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else error
        raise ValueError(f"{source}: {cause}") from None
