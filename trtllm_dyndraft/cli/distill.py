"""The `distill` command: trains a draft head on text that its target generates."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from trtllm_dyndraft.cli.options import ModelArg
from trtllm_dyndraft.distill.settings import (
    DEFAULT_HEAD_KIND,
    DEFAULT_SEED,
    CorpusConfig,
    HeadKind,
    Recipe,
)

_CORPUS, _RECIPE = CorpusConfig(), Recipe()


def distill(
    model: ModelArg,
    output: Annotated[Path, typer.Option(help="The directory for the head.", file_okay=False)],
    head: Annotated[HeadKind, typer.Option(help="The kind of head.")] = DEFAULT_HEAD_KIND,
    prompts: Annotated[
        Path | None,
        typer.Option(help="JSONL or CSV prompts to answer first.", exists=True, dir_okay=False),
    ] = None,
    num_tokens: Annotated[
        int | None,
        typer.Option(
            help="Tokens that the target generates.",
            min=1,
            show_default=f"{_CORPUS.num_tokens}, or what --max-minutes allows",
        ),
    ] = None,
    max_len: Annotated[
        int, typer.Option(help="Maximum tokens per dialogue.", min=8)
    ] = _CORPUS.max_len,
    batch_size: Annotated[
        int, typer.Option(help="Dialogues generated per batch.", min=2)
    ] = _CORPUS.batch_size,
    work_dir: Annotated[
        Path | None,
        typer.Option(help="Stores the corpus for later runs.", file_okay=False),
    ] = None,
    epochs: Annotated[
        float, typer.Option(help="Passes over the corpus.", min=0.01)
    ] = _RECIPE.epochs,
    max_minutes: Annotated[
        float | None,
        typer.Option(
            help="The time limit. With --num-tokens, it excludes the generation.", min=0.01
        ),
    ] = None,
    learning_rate: Annotated[
        float, typer.Option(help="The peak learning rate.", min=0)
    ] = _RECIPE.learning_rate,
    draft_vocab_size: Annotated[
        int, typer.Option(help="Tokens that an EAGLE-3 or DSpark head can draft.", min=1)
    ] = _RECIPE.draft_vocab_size,
    device: Annotated[
        Literal["auto", "cpu", "cuda"], typer.Option(help="auto selects a GPU if there is one.")
    ] = "auto",
    dtype: Annotated[
        Literal["auto", "bfloat16", "float32"],
        typer.Option(help="auto is bfloat16 on a GPU and float32 on a CPU."),
    ] = "auto",
    seed: Annotated[
        int, typer.Option(help="For generation and training.", min=0, max=2**32)
    ] = DEFAULT_SEED,
) -> None:
    """Train a draft head for MODEL on text that MODEL generates."""
    from trtllm_dyndraft.bench.data.prompts import read_chats
    from trtllm_dyndraft.distill.pipeline import distill_head

    texts = tuple(chat.text for chat in read_chats(prompts)) if prompts else ()
    corpus_config = CorpusConfig(
        num_tokens or _CORPUS.num_tokens,
        batch_size,
        max_len,
        texts,
        seed,
        is_time_limited=num_tokens is None,
    )
    recipe = Recipe(
        epochs=epochs,
        max_minutes=max_minutes or _RECIPE.max_minutes,
        learning_rate=learning_rate,
        draft_vocab_size=draft_vocab_size,
        seed=seed,
    )
    # SystemExit unwinds like Ctrl-C, so that the training saves a checkpoint.
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        length = distill_head(model, output, work_dir, head, corpus_config, recipe, device, dtype)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    typer.echo(f"Wrote {output}. Acceptance length at k=3 on held-out text: {length:.2f}")
