"""The `distill` command's job: generate a corpus with the target, and train a head on it."""

import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from trtllm_dyndraft.distill.data_generation import DataGenerator
from trtllm_dyndraft.distill.directories import (
    SHARD_PATTERN,
    get_auxiliary_directory,
    validate_directory,
    validate_head_directory,
)
from trtllm_dyndraft.distill.fitting import fit_head
from trtllm_dyndraft.distill.manifest import Manifest, build_manifest, read_manifest
from trtllm_dyndraft.distill.precision import has_native_matmul
from trtllm_dyndraft.distill.prompt_template import PromptTemplate
from trtllm_dyndraft.distill.settings import CorpusConfig, HeadKind, Recipe
from trtllm_dyndraft.distill.target import FrozenTarget
from trtllm_dyndraft.distill.time_limit import Deadlines
from trtllm_dyndraft.distill.work_directory import build_corpus, open_work_directory
from trtllm_dyndraft.llmapi.llm import LLM
from trtllm_dyndraft.models.checkpoint import Checkpoint
from trtllm_dyndraft.models.loader import read_decoder_config
from trtllm_dyndraft.models.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)

DIGEST_LEN = 16


def distill_head(
    model: str,
    output: Path,
    work_directory: Path | None,
    kind: HeadKind,
    corpus_config: CorpusConfig,
    recipe: Recipe,
    device: str,
    dtype: str,
) -> float:
    """Write a head to `output`, and return its acceptance length on held-out samples.

    The engine holds the only copy of the target, and is shut down before the training.
    """
    output = validate_head_directory(output, "--output")
    if work_directory is not None:
        work_directory = validate_directory(work_directory, "--work-dir")
        read_manifest(work_directory)  # reports an invalid manifest before any download
    checkpoint = Checkpoint(model)
    model_config, tokenizer = read_decoder_config(checkpoint), load_tokenizer(model)
    max_len = min(corpus_config.max_len, model_config.max_positions)
    corpus_config = replace(corpus_config, max_len=max_len)
    template = PromptTemplate(tokenizer, model_config.eos_token_ids)
    template.validate_prompts(corpus_config.prompts, max_len)
    manifest = build_manifest(checkpoint, tokenizer, template.stop_ids, corpus_config)

    with _use_corpus_directory(work_directory, output, manifest) as directory:
        llm, states_dtype = _start_engine(checkpoint, corpus_config, device, dtype)
        with llm:
            deadlines = Deadlines.from_time_limit(recipe.max_minutes)
            open_work_directory(directory, manifest, llm.target_model)
            deadline = deadlines.corpus if corpus_config.is_time_limited else math.inf
            generator = DataGenerator(llm, template, states_dtype, deadline)
            samples = build_corpus(generator, corpus_config, directory)
            target = FrozenTarget.from_decoder(llm.target_model)
        if not corpus_config.is_time_limited:
            deadlines = Deadlines.from_time_limit(recipe.max_minutes)
        length = fit_head(target, samples, len(template.prefix), output, kind, recipe, deadlines)
        del samples  # unmaps the shards, which NFS cannot delete while they are open
    return length


def _start_engine(
    checkpoint: Checkpoint, config: CorpusConfig, device: str, dtype: str
) -> tuple[LLM, torch.dtype]:
    """Return the engine, and the dtype in which to store hidden states."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if dtype == "auto":  # Most CPUs have no fast 16-bit GEMM.
        dtype = "bfloat16" if device == "cuda" else "float32"
    states_dtype = getattr(torch, dtype)
    llm = LLM(
        checkpoint.directory,
        engine="embedded",
        skip_tokenizer_init=True,
        device=device,
        dtype=dtype if has_native_matmul(torch.device(device), states_dtype) else "float32",
        max_batch_size=config.batch_size,
        max_seq_len=config.max_len,
    )
    return llm, states_dtype


@contextmanager
def _use_corpus_directory(
    work_directory: Path | None, output: Path, manifest: Manifest
) -> Iterator[Path]:
    """Yield `work_directory`, or else a directory next to `output` that a successful run deletes.

    The latter depends on `manifest`, so a rerun with other settings neither fails nor overwrites.
    """
    parent = get_auxiliary_directory(output, "corpus")
    directory = work_directory or parent / manifest.compute_digest()[:DIGEST_LEN]
    obsolete_directories = [directory]
    try:
        yield directory
        obsolete_directories = list(parent.glob("[0-9a-f]" * DIGEST_LEN))
    except BaseException:
        if any(directory.glob(SHARD_PATTERN)):
            logger.warning("The corpus is in %s. The same command reuses it.", directory)
            obsolete_directories = []
        raise
    finally:
        if work_directory is None and parent.exists():
            for path in obsolete_directories:
                shutil.rmtree(path, ignore_errors=True)
            if not any(parent.iterdir()):
                parent.rmdir()
