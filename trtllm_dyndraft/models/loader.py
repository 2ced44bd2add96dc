"""Loads a target, a draft model or a head. Configs are validated before any weight is read."""

from collections.abc import Sequence
from pathlib import Path

import torch

from trtllm_dyndraft.models.checkpoint import Checkpoint
from trtllm_dyndraft.models.config import DecoderConfig, Json, parse_config
from trtllm_dyndraft.models.decoder import Decoder
from trtllm_dyndraft.models.draft_head import DraftHead, parse_head_config
from trtllm_dyndraft.models.eagle3 import build_eagle3_head, read_stored_head_dim
from trtllm_dyndraft.models.eagle3_config import (
    EAGLE3_KEYS,
    flatten_eagle3_config,
    resolve_aux_layer_ids,
)
from trtllm_dyndraft.models.mtp import build_mtp_head
from trtllm_dyndraft.models.weights import CheckpointWeights

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def load_decoder(
    model: str | Path,
    *,
    dtype: str,
    device: torch.device,
    dummy: bool,
    max_seq_len: int | None,
    revision: str | None = None,
    quantization: str | None = None,
) -> Decoder:
    """Load a target. Without `max_seq_len`, it accepts the checkpoint's whole context."""
    checkpoint = Checkpoint(model, revision)
    config = read_decoder_config(checkpoint)
    if max_seq_len is not None and max_seq_len > config.max_positions:
        raise ValueError(
            f"max_seq_len={max_seq_len} is more than the embedded engine can run with "
            f"{checkpoint.name}, whose max_position_embeddings allows {config.max_positions}. "
            f"Set max_seq_len to {config.max_positions} or less."
        )
    torch_dtype = _resolve_dtype(dtype, checkpoint.config, device)
    weights = CheckpointWeights(
        checkpoint, torch_dtype, device, dummy, quantize=False, convert_to_fp8=quantization == "fp8"
    )
    return Decoder(config, weights, max_seq_len or config.max_positions, config.vocab_size)


def load_draft_model(
    source: str | Path, target: Decoder, *, dummy: bool, quantize: bool
) -> Decoder:
    """Load a decoder that accepts every position and every token id of `target`."""
    checkpoint = Checkpoint(source)
    config = read_decoder_config(checkpoint)
    if config.vocab_size != target.config.vocab_size:
        _validate_same_vocabulary(checkpoint, target.checkpoint)
    weights = CheckpointWeights(checkpoint, target.dtype, target.device, dummy, quantize)
    return Decoder(config, weights, target.max_seq_len, target.config.vocab_size)


def load_eagle3_head(
    source: str | Path,
    target: Decoder,
    *,
    dummy: bool,
    quantize: bool,
    layers_to_capture: Sequence[int] | None = None,
) -> DraftHead:
    """Load an EAGLE-3 head. `layers_to_capture` overrides the layer ids of its config."""
    checkpoint = Checkpoint(source)
    raw = checkpoint.config
    if raw.get("num_nextn_predict_layers") and not raw.keys() & EAGLE3_KEYS:
        raise ValueError(f"{checkpoint.name} holds an MTP head. Use decoding_type MTP.")
    settings = flatten_eagle3_config(raw, checkpoint.name)
    config = parse_head_config(settings, checkpoint, target)
    if config.num_layers != 1:
        raise ValueError(
            f"{checkpoint.name} has num_hidden_layers={config.num_layers}, but the embedded engine "
            "runs EAGLE-3 heads of one layer. Check that speculative_model names a head."
        )
    aux_layer_ids = resolve_aux_layer_ids(settings, target.config.num_layers, layers_to_capture)
    weights = CheckpointWeights(checkpoint, target.dtype, target.device, dummy, quantize)
    if not settings.get("head_dim"):
        settings |= {"head_dim": read_stored_head_dim(weights, config)}
        config = parse_head_config(settings, checkpoint, target)
    return build_eagle3_head(weights, config, settings, target, aux_layer_ids)


def load_mtp_head(
    source: str | Path | None, target: Decoder, *, dummy: bool, quantize: bool
) -> DraftHead:
    """Load an MTP head from `source`, or from the target's checkpoint if `source` is None."""
    checkpoint, config = target.checkpoint, target.config
    if source is not None:
        checkpoint = Checkpoint(source)
        if checkpoint.config.keys() & EAGLE3_KEYS:
            raise ValueError(
                f"{checkpoint.name} is not an MTP head in DeepSeek's, MiMo's or Qwen's layout. "
                "For an EAGLE-3 head, use decoding_type Eagle3."
            )
        config = parse_head_config(checkpoint.config, checkpoint, target)
    weights = CheckpointWeights(checkpoint, target.dtype, target.device, dummy, quantize)
    return build_mtp_head(weights, config, target)


def read_decoder_config(checkpoint: Checkpoint) -> DecoderConfig:
    """Return the config of a target or a draft model, with the EOS ids of both config files."""
    raw = checkpoint.config
    if raw.keys() & {*EAGLE3_KEYS, "dyndraft_format_version"}:
        raise ValueError(
            f"{checkpoint.name} is a draft head. Give it as speculative_model, and its target as "
            "the model."
        )
    eos_token_ids = []
    for file in (raw, checkpoint.read_json("generation_config.json")):
        if (ids := file.get("eos_token_id")) is not None:
            eos_token_ids += ids if isinstance(ids, list) else [ids]
    config = parse_config(raw | {"eos_token_ids": eos_token_ids}, checkpoint.name)
    architectures = raw.get("architectures") or []
    for architecture in architectures if isinstance(architectures, list) else [architectures]:
        if str(architecture).lower() != f"{config.model_type}forcausallm":
            raise ValueError(
                f"{checkpoint.name} has the architecture {architecture}, which the embedded engine "
                f"does not run. It runs the plain {config.model_type} language model."
            )
    return config


def _validate_same_vocabulary(draft: Checkpoint, target: Checkpoint) -> None:
    """Compare the base vocabularies, if both checkpoints have a tokenizer.json."""
    draft_vocab, target_vocab = (
        checkpoint.read_json("tokenizer.json").get("model", {}).get("vocab")
        for checkpoint in (draft, target)
    )
    if draft_vocab and target_vocab and draft_vocab != target_vocab:
        raise ValueError(
            f"The draft model {draft.name} and the target {target.name} have different "
            f"vocabularies in tokenizer.json ({len(draft_vocab)} and {len(target_vocab)} tokens). "
            "Use a draft model with the target's tokenizer."
        )


def _resolve_dtype(name: str, raw: Json, device: torch.device) -> torch.dtype:
    if name == "auto":  # Most CPUs have no fast 16-bit GEMM.
        stored = raw.get("dtype") or raw.get("torch_dtype")
        return _DTYPES.get(str(stored), torch.float32) if device.type == "cuda" else torch.float32
    if name not in _DTYPES:
        raise ValueError(f"dtype must be auto, {', '.join(_DTYPES)}, not {name!r}")
    return _DTYPES[name]
