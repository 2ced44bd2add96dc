"""Stores a corpus as shards, and reuses them only for the model and settings that wrote them."""

import logging
import random
import time
from itertools import count
from pathlib import Path

import torch
from tqdm import tqdm

from trtllm_dyndraft.distill.corpus import TrainingSample, load_shard, save_shard
from trtllm_dyndraft.distill.data_generation import DataGenerator
from trtllm_dyndraft.distill.directories import MANIFEST_NAME, SHARD_PATTERN
from trtllm_dyndraft.distill.manifest import Manifest, read_manifest
from trtllm_dyndraft.distill.settings import CorpusConfig
from trtllm_dyndraft.distill.target import record_decoder_states
from trtllm_dyndraft.models.decoder import Decoder
from trtllm_dyndraft.paths import publish_text, validate_output_path

logger = logging.getLogger(__name__)

# The median relative error of recomputed states that rounding explains.
FLOAT32_TOLERANCE, BFLOAT16_TOLERANCE = 1e-3, 0.1


def open_work_directory(directory: Path, manifest: Manifest, decoder: Decoder) -> None:
    """Write the manifest of a new corpus. Raise ValueError if a stored corpus is stale."""
    stored, shard_paths = read_manifest(directory), sorted(directory.glob(SHARD_PATTERN))
    if stored is None or not shard_paths:
        path = validate_output_path(directory / MANIFEST_NAME)
        publish_text(path, manifest.model_dump_json(indent=2) + "\n")
    elif differences := stored.find_differences(manifest):
        raise ValueError(
            f"{directory} holds a corpus generated with different {', '.join(differences)}: "
            "choose another --work-dir"
        )
    elif stored.weights is None:
        for path in shard_paths:
            _validate_stored_states(path, decoder)


def _validate_stored_states(path: Path, decoder: Decoder) -> None:
    """Recompute one sample of a corpus whose manifest has no digest of the weights."""
    sample = load_shard(path, decoder.config)[0]
    expected = record_decoder_states(decoder, sample.tokens.tolist(), torch.float32).states
    errors = (sample.states - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)
    error = float(errors.quantile(0.5, dim=0).max())
    is_float32 = sample.states.dtype == decoder.dtype == torch.float32
    if not error <= (tolerance := FLOAT32_TOLERANCE if is_float32 else BFLOAT16_TOLERANCE):
        raise ValueError(
            f"{path} holds the hidden states of a model with different weights or config "
            f"(relative error {error:.2g}, tolerance {tolerance}): choose another --work-dir"
        )


def build_corpus(
    generator: DataGenerator, config: CorpusConfig, directory: Path
) -> list[TrainingSample]:
    """Load the stored shards, and generate the missing ones until the deadline, one per batch."""
    prompts: list[str | None] = [*config.prompts]
    random.Random(config.seed).shuffle(prompts)
    samples: list[TrainingSample] = []
    num_tokens, batch_size = 0, config.batch_size
    with tqdm(total=config.num_tokens, desc="Generating", unit="token", unit_scale=True) as bar:
        for index in count():
            path = directory / f"shard-{index:05d}.safetensors"
            if not path.exists():
                if samples and time.monotonic() >= generator.deadline:
                    break
                batch = prompts[index * batch_size : (index + 1) * batch_size]
                batch += [None] * (batch_size - len(batch))
                shard = generator.generate_samples(batch, seed=(config.seed << 20) + index)
                # A later run must still answer the prompts that the deadline truncated.
                if not any(batch) or time.monotonic() < generator.deadline:
                    save_shard(shard, path)
            if path.exists():
                shard = load_shard(path, generator.llm.target_model.config)
            samples += shard
            num_tokens += sum(map(len, shard))
            bar.update(min(num_tokens, config.num_tokens) - bar.n)
            if num_tokens >= config.num_tokens:
                return samples
    logger.warning(
        "max_minutes limits the corpus to %d of %d tokens.", num_tokens, config.num_tokens
    )
    return samples
