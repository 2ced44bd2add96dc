"""Runs a model briefly, with and without speculation, and checks the results."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from trtllm_dyndraft.cli.checks.outputs import (
    Stats,
    check_acceptance,
    check_draft_lens,
    check_graphs,
    check_output,
    list_draft_lens,
)
from trtllm_dyndraft.cli.checks.result import CheckResult

PROMPTS = (
    "Here is how to boil an egg, step by step:\n1.",
    "The three largest planets of the solar system are",
    "def is_prime(n):\n",
    "Dear Ms. Okafor,\n\nThank you for your letter of",
    "A train covers 120 km in 2 hours. To find its speed, we",
    "The difference between a list and a tuple in Python is",
    "Once upon a time, in a village by the sea,",
    "Regular exercise has many benefits. First,",
)
"""Each prompt has a higher `max_tokens` than the last, so the batch shrinks through every size."""
MIN_OUTPUT_LEN, OUTPUT_LEN_STEP = 24, 16


def check_model(model: str, args: dict[str, Any]) -> Iterator[CheckResult]:
    """Run the config's auto if it has one. Unless that varies the length, a schedule must."""
    spec = dict(args["speculative_config"])
    if args["engine"] == "trtllm" and _pop_auto_variable():
        spec |= {"draft_len_schedule": "auto", "max_concurrency": None}
    if auto_config := spec.get("auto_config"):
        spec["auto_config"] = {**auto_config, "save_profile": None}  # The run is too short to save.
    schedule, runs = _build_check_schedule(spec, args["engine"]), []
    if not schedule or str(spec.get("draft_len_schedule")).lower() == "auto":
        runs.append(_run_prompts(model, args | {"speculative_config": spec}))
    if schedule and not (runs and len(list_draft_lens(runs[0][1])) > 1):
        yield CheckResult("note", "schedule of this check", str(schedule))
        spec.pop("auto_config", None)
        spec |= {"draft_len_schedule": schedule, "max_concurrency": None}
        runs.append(_run_prompts(model, args | {"speculative_config": spec}))
    expected, _ = _run_prompts(model, args | {"speculative_config": None})
    yield check_draft_lens(runs[-1][1], must_change=bool(schedule))
    for outputs, stats in runs:
        yield check_output(outputs, expected)
        yield check_graphs(stats, are_expected=_expects_graphs(args))
        yield check_acceptance(stats)


def _pop_auto_variable() -> bool:
    """Clear the variable, which would otherwise apply to every run of the check."""
    from trtllm_dyndraft.trtllm.settings import MODE_VARIABLE, ExtensionSettings

    settings = ExtensionSettings.from_environment()
    os.environ.pop(MODE_VARIABLE, None)
    return bool(settings and settings.auto)


def _build_check_schedule(spec: Mapping[str, Any], engine: str) -> dict[int, int] | None:
    """Return a schedule whose length changes within `len(PROMPTS)` requests, or None."""
    max_draft_len = spec.get("max_draft_len") or spec.get("num_nextn_predict_layers") or 1
    is_tree = spec.get("use_dynamic_tree") or spec.get("eagle_choices")
    is_supported = spec.get("decoding_type") not in ("DSpark", "NGram", "AUTO") and not is_tree
    if (
        not isinstance(max_draft_len, int)
        or max_draft_len < 2
        or (engine == "trtllm" and not is_supported)
    ):
        return None
    return {1: max_draft_len, 4: -(-max_draft_len // 2), len(PROMPTS): 1}


def _run_prompts(model: str, args: dict[str, Any]) -> tuple[list[list[int]], Stats]:
    from trtllm_dyndraft import LLM, SamplingParams

    params = [
        SamplingParams(max_tokens=MIN_OUTPUT_LEN + OUTPUT_LEN_STEP * index, ignore_eos=True)
        for index in range(len(PROMPTS))
    ]
    with LLM(model, **args) as llm:
        # Without a tokenizer, a prompt's bytes serve as token ids.
        prompts = [
            [byte % 64 for byte in text.encode()] if llm.tokenizer is None else text
            for text in PROMPTS
        ]
        results = llm.generate(prompts, params, use_tqdm=False)
        for error in filter(None, (getattr(result, "error", None) for result in results)):
            raise ValueError(f"a request of the check failed: {error}")
        return [list(result.outputs[0].token_ids) for result in results], llm.get_stats()


def _expects_graphs(args: Mapping[str, Any]) -> bool:
    if args.get("cuda_graph_config", {}) is None:
        return False
    if args["engine"] == "trtllm":
        return True

    import torch

    return torch.cuda.is_available() and args.get("device") != "cpu"
