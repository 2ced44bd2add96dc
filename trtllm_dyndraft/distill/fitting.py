"""From traces, or plain token ids, to a head's folder."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from trtllm_dyndraft.distill.corpus import MIN_TRACE_LEN, Trace, trace_sequence
from trtllm_dyndraft.distill.directories import (
    get_checkpoint_directory,
    remove_checkpoint,
    validate_head_directory,
)
from trtllm_dyndraft.distill.evaluation import acceptance_length
from trtllm_dyndraft.distill.export import save_head
from trtllm_dyndraft.distill.heads import Eagle3Head, Head, LayerShape, MtpHead
from trtllm_dyndraft.distill.settings import DEFAULT_HEAD_KIND, HeadKind, Recipe
from trtllm_dyndraft.distill.time_limit import Deadlines
from trtllm_dyndraft.distill.training import Trainer

logger = logging.getLogger(__name__)

HEAD_CLASSES = {"eagle3": Eagle3Head, "mtp": MtpHead}
MAX_HELD_OUT = 32
MIN_NUM_TRACES = 2  # one to train on, and one held out
NUM_CHECKPOINTS = 8


def train_head(
    target: Any,
    sequences: Sequence[Sequence[int]],
    output: Path | str,
    kind: HeadKind = DEFAULT_HEAD_KIND,
    recipe: Recipe | None = None,
) -> float:
    """Train a head for a transformers model on token ids, ideally the model's own text.

    Returns the acceptance length at a draft length of 3, on sequences that were held out.
    """
    if kind not in HEAD_CLASSES:
        raise ValueError(f"kind must be {' or '.join(HEAD_CLASSES)}, not {kind!r}")
    output, recipe = validate_head_directory(output, "output"), recipe or Recipe()
    deadlines = Deadlines.start(recipe.max_minutes)
    traces: list[Trace] = []
    for token_ids in sequences:
        if len(traces) >= MIN_NUM_TRACES and time.monotonic() >= deadlines.corpus:
            logger.warning("max_minutes limits the corpus to the first %d sequences.", len(traces))
            break
        if len(token_ids) >= MIN_TRACE_LEN:
            traces.append(trace_sequence(target, list(token_ids)))
    return fit_head(target, traces, 0, output, kind, recipe, deadlines)


def fit_head(
    target: Any,
    traces: list[Trace],
    prefix_len: int,
    output: Path,
    kind: HeadKind,
    recipe: Recipe,
    deadlines: Deadlines,
) -> float:
    """Like `train_head`, for traces that all open with the same `prefix_len` tokens."""
    traces = [trace for trace in traces if len(trace) >= prefix_len + MIN_TRACE_LEN]
    if len(traces) < MIN_NUM_TRACES:
        raise ValueError(
            f"training needs at least {MIN_NUM_TRACES} sequences of {MIN_TRACE_LEN} or more tokens"
        )
    num_held_out = min(MAX_HELD_OUT, len(traces) // 20 + 1)
    held_out, traces = traces[:num_held_out], traces[num_held_out:]
    with torch.random.fork_rng():
        torch.manual_seed(recipe.seed)
        head = HEAD_CLASSES[kind](LayerShape.of(target)).to(target.device)
        trainer = Trainer(head, target, traces, prefix_len, recipe)
        size = recipe.draft_vocab_size if kind == "eagle3" else target.config.vocab_size
        ids = commonest_tokens(trainer.token_counts, size)
        _train_and_save(trainer, head, target, ids, output, deadlines.training)
    return acceptance_length(head, target, ids, held_out, prefix_len, deadlines.evaluation)


def _train_and_save(
    trainer: Trainer, head: Head, target: Any, draft_ids: Tensor, output: Path, deadline: float
) -> None:
    """Save checkpoints periodically and on an interrupt, and the complete head to `output`."""
    checkpoint_directory = get_checkpoint_directory(output)
    if checkpoint_directory != output:
        logger.warning(
            "The head in %s stays until the training is complete. Checkpoints go to %s.",
            output,
            checkpoint_directory,
        )
    progress, num_saved = 0.0, 0
    try:
        with tqdm(total=100, desc="Training", unit="%") as bar:
            for progress, loss in trainer.run(deadline):
                if num_saved < int(progress * NUM_CHECKPOINTS) < NUM_CHECKPOINTS:
                    num_saved = int(progress * NUM_CHECKPOINTS)
                    save_head(head, target, draft_ids, checkpoint_directory)
                bar.set_postfix(loss=loss, refresh=False)
                bar.update(int(100 * progress) - bar.n)
        save_head(head, target, draft_ids, output)
    except (KeyboardInterrupt, SystemExit):
        if progress:
            save_head(head, target, draft_ids, checkpoint_directory)
            logger.warning(
                "Interrupted at %d%% of the training. The checkpoint in %s is a usable head.",
                100 * progress,
                checkpoint_directory,
            )
        raise
    remove_checkpoint(output)


def commonest_tokens(counts: Tensor, size: int) -> Tensor:
    """In rising order. Among rare tokens low ids win, as tokenizers merge common text first."""
    prior = torch.linspace(2, 0, len(counts), device=counts.device)
    return (counts + prior).topk(min(size, len(counts))).indices.sort().values
