"""Answer real prompts while the batch drains, and watch the draft length follow it."""

import itertools
import time

from rich.console import Console
from rich.table import Table
from rich.text import Text

from trtllm_dyndraft import LLM, Eagle3DecodingConfig, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEDULE = {2: 4, 4: 3, 8: 1}
QUESTIONS = [  # each with its limit on tokens, so that they finish one after another
    ("What is the capital of Italy?", 10),
    ("Name three fruits.", 14),
    ("What does a thermometer measure?", 18),
    ("Why is the sky blue?", 26),
    ("How do bees make honey?", 34),
    ("What is a black hole?", 42),
    ("Give me tips for sleeping better.", 60),
    ("What is the difference between a list and a tuple in Python?", 90),
    ("Explain how a bicycle's gears work.", 130),
    ("Write a Python function that checks whether a number is prime.", 240),
]


def generate_replies(llm):
    """Return the replies, the seconds that they took, and the stats of each iteration."""
    prompts = [
        llm.tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
        )
        for question, _ in QUESTIONS
    ]
    params = [SamplingParams(max_tokens=limit) for _, limit in QUESTIONS]
    start_time = time.perf_counter()
    outputs = [result.outputs[0] for result in llm.generate(prompts, params)]
    return outputs, time.perf_counter() - start_time, llm.get_stats()


def compute_tokens_per_step(stats):
    return sum(s["numEmittedTokens"] for s in stats) / sum(s["numDecoding"] for s in stats)


def build_timeline_table(stats):
    table = Table("iterations", "batch size", "draft length", "acceptance length")
    for length, group in itertools.groupby(stats, lambda s: s["runtimeDraftLen"]):
        steps = list(group)
        table.add_row(
            str(len(steps)),
            f"{steps[0]['batchSize']} to {steps[-1]['batchSize']}",
            f"{length} {'█' * length}" if length else "off",
            f"{compute_tokens_per_step(steps):.2f}",
        )
    return table


def main():
    console, runs = Console(highlight=False), {}
    spec = Eagle3DecodingConfig(speculative_model="builtin:smollm2-135m", max_draft_len=4)
    with LLM(MODEL, engine="embedded", dtype="float32", speculative_config=spec) as llm:
        generate_replies(llm)  # Untimed: oneDNN compiles its GEMM kernels on first use.
        for name, policy in {"off": 0, "schedule": SCHEDULE, "auto": "auto"}.items():
            llm.set_draft_policy(policy)
            runs[name] = generate_replies(llm)

    for (question, _), output in zip(QUESTIONS, runs["schedule"][0], strict=True):
        console.print(Text(question, "bold"), Text(output.text), sep="\n", end="\n\n")
    console.print(f"draft_len_schedule={SCHEDULE}", build_timeline_table(runs["schedule"][2]))

    table = Table("speculation", "tokens/s", "speed-up", "acceptance length", "same output")
    plain, plain_seconds, _ = runs["off"]
    for name, (outputs, seconds, stats) in runs.items():
        table.add_row(
            name,
            f"{sum(output.length for output in outputs) / seconds:.0f}",
            f"{plain_seconds / seconds:.2f}x",
            f"{compute_tokens_per_step(stats):.2f}",
            "yes" if [o.token_ids for o in outputs] == [o.token_ids for o in plain] else "NO",
        )
    console.print(f"\n{llm.hardware}, float32", table)


if __name__ == "__main__":
    main()
