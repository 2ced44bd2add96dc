"""`trtllm-dyndraft generate`: complete prompts from the command line."""

from __future__ import annotations

import time
from statistics import fmean
from typing import Annotated

import typer

from trtllm_dyndraft.bench.data.samples import Chat, encode_prompt, is_valid_unicode
from trtllm_dyndraft.bench.runner import get_hf_tokenizer
from trtllm_dyndraft.cli.options import ConfigOption, EngineOption, ModelArg, read_llm_args


def generate(
    model: ModelArg,
    prompt: Annotated[list[str], typer.Option(help="Repeat it for a batch.")],
    config: ConfigOption = None,
    engine: EngineOption = "auto",
    max_tokens: Annotated[int, typer.Option(help="Maximum output tokens per prompt.")] = 256,
    temperature: Annotated[
        float | None, typer.Option(help="Default: greedy; 1 with --top-p.")
    ] = None,
    top_p: Annotated[float | None, typer.Option(help="Nucleus sampling.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    chat: Annotated[bool, typer.Option(help="Apply the model's chat template, if any.")] = True,
) -> None:
    """Complete prompts. The text goes to standard output, and the speed to standard error."""
    for number, text in enumerate(prompt, 1):
        if not text or not is_valid_unicode(text):
            raise ValueError(f"--prompt number {number} must be non-empty UTF-8 text, got {text!r}")

    from trtllm_dyndraft import LLM, SamplingParams

    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed)
    with LLM(model, **read_llm_args(config, engine)) as llm:
        tokenizer = get_hf_tokenizer(llm)
        inputs = [
            encode_prompt(Chat.from_user_text(text), tokenizer) if chat and tokenizer else text
            for text in prompt
        ]
        start_time = time.perf_counter()
        results = [llm.generate_async(item, params, streaming=True) for item in inputs]
        for result in results:
            for update in result:
                print(update.outputs[0].text_diff, end="", flush=True)
            print()
        elapsed_s = time.perf_counter() - start_time
    num_tokens = sum(len(result.outputs[0].token_ids) for result in results)
    tokens_per_step = fmean(result.avg_decoded_tokens_per_iter or 1 for result in results)
    typer.echo(
        f"{num_tokens} tokens, {num_tokens / elapsed_s:.1f} a second, {tokens_per_step:.2f} a step",
        err=True,
    )
