"""Validates a benchmark's inputs before the model loads, which can take minutes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtllm_dyndraft.bench.data.datasets import Dataset
from trtllm_dyndraft.bench.data.samples import Sample, encode_samples
from trtllm_dyndraft.bench.runner import SamplingOptions, build_requests

_FORMATS_WITH_TOKENIZER = ("sharegpt", "sonnet")


def validate_inputs(
    model: str,
    args: Mapping[str, Any],
    dataset: Dataset,
    sampling: SamplingOptions,
    sample_count: int,
    *,
    allow_failures: bool = False,
) -> None:
    """Build the requests of `sample_count` samples, and raise ValueError if that fails.

    A prompt longer than `max_seq_len` is an error too. With `allow_failures`, it is an error only
    if every prompt is.
    """
    path = Path(dataset.dataset_path or "")
    if path.is_fifo() or path.is_char_device():  # A second read would return no rows.
        return
    samples = _draw_tokenized_samples(model, args, dataset, sample_count)
    requests = build_requests(samples, sampling, dataset.seed, acceptance=None)
    max_seq_len = args.get("max_seq_len")
    if requests and type(max_seq_len) is int:
        prompt_len = (min if allow_failures else max)(len(request.prompt) for request in requests)
        if prompt_len >= max_seq_len:
            raise ValueError(
                f"a prompt of {dataset.label} has {prompt_len} tokens, so max_seq_len="
                f"{max_seq_len} allows no output: raise max_seq_len, or use shorter prompts"
            )


def _draw_tokenized_samples(
    model: str, args: Mapping[str, Any], dataset: Dataset, sample_count: int
) -> list[Sample]:
    """Draw and tokenize samples. Return none if only TensorRT-LLM can load their tokenizer."""
    # Without num_prompts there is no warning about repeated rows, which the run itself logs.
    sample_count = dataset.num_prompts or sample_count
    dataset = dataset.model_copy(update={"num_prompts": None})
    samples = []
    if dataset.name in _FORMATS_WITH_TOKENIZER:
        dataset.validate_rows()
    else:
        samples = dataset.draw_samples(sample_count)
        if all(isinstance(sample.prompt, list) for sample in samples):
            return samples

    from trtllm_dyndraft.llmapi.llm import choose_engine, get_capabilities

    try:
        tokenizer = _load_configured_tokenizer(model, args)
    except ValueError:
        if get_capabilities(choose_engine(args.get("engine", "auto"), args)).has_validated_config:
            raise
        return []
    return encode_samples(samples or dataset.draw_samples(sample_count, tokenizer), tokenizer)


def _load_configured_tokenizer(model: str, args: Mapping[str, Any]) -> Any:
    if args.get("skip_tokenizer_init"):
        return None

    from trtllm_dyndraft.models.tokenizer import load_tokenizer

    source = args.get("tokenizer")
    return load_tokenizer(source) if source else load_tokenizer(model, args.get("revision"))
