"""Named acceptance rates for synthetic runs, which need no trained drafter."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter

from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.config.speculative import AcceptanceRates, DecodingBaseConfig

logger = logging.getLogger(__name__)

ACCEPTANCE_HELP = (
    "Synthetic acceptance instead of the drafter's own: chat, easy, hard, mixed, "
    "or rates by position such as 0.8/0.6/0.4."
)
_POSITIONS = range(1, 17)
NAMED_RATES = {
    # Close to the rates published for EAGLE-3 on MT-Bench. The other two are assumptions.
    "chat": [0.75, 0.54, 0.38, 0.26, 0.18, 0.125, 0.087, 0.06],
    "easy": [0.9**position for position in _POSITIONS],
    "hard": [0.35**position for position in _POSITIONS],
}


@lru_cache
def parse_acceptance(text: str) -> list[list[float]]:
    """Parse `chat`, `0.8/0.6/0.4` or a mix such as `chat+hard` into one rate list per part."""
    parts = text.lower().replace("mixed", "easy+hard").split("+")
    try:
        return [
            NAMED_RATES.get(part) or TypeAdapter(AcceptanceRates).validate_python(part.split("/"))
            for part in map(str.strip, parts)
        ]
    except ValueError:
        raise ValueError(
            f"acceptance must be {', '.join(NAMED_RATES)}, mixed, or non-increasing rates in "
            f"[0, 1] such as 0.8/0.6/0.4, got {text!r}"
        ) from None


def get_request_rates(acceptance: str | None, index: int) -> list[float] | None:
    """Return the rates of request `index`. Requests take the parts of a mix round-robin."""
    mix = parse_acceptance(acceptance) if acceptance else None
    return mix[index % len(mix)] if mix else None


def parse_speculative_config(args: Mapping[str, Any]) -> DecodingBaseConfig | None:
    """Validate and return `speculative_config` from the arguments of `LLM`."""
    config = args.get("speculative_config")
    return EngineConfig(model="", speculative_config=config).speculative_config


def apply_synthetic_acceptance(args: Mapping[str, Any], acceptance: str | None) -> dict[str, Any]:
    """Return a copy of the arguments of `LLM`, in synthetic mode if `acceptance` is set."""
    if acceptance and (config := parse_speculative_config(args)):
        rates = parse_acceptance(acceptance)[0]
        changes = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}
        return {**args, "speculative_config": config.copy_with(**changes)}
    if acceptance:
        logger.warning("--acceptance has no effect without a speculative_config")
    return dict(args)
