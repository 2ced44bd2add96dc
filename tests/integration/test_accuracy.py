"""SmolLM2 under a dynamic draft length: the output of transformers, and real acceptance.

With `--gsm8k FILE` the questions are GSM8K's. Otherwise they are generated word problems.
"""

import json
import random
from pathlib import Path

import pytest
import torch

from tests.engine_helpers import (
    force_draft_lens,
    generate_greedy,
    get_output_tokens,
    sum_draft_counts,
)
from trtllm_dyndraft import LLM, Eagle3DecodingConfig, MTPDecodingConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD = "builtin:smollm2-135m"
NUM_PROMPTS = 10
OUTPUT_LENS = [12 + 6 * index for index in range(NUM_PROMPTS)]  # so that the batch drains


def generate_word_problems(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        name = rng.choice(["Ana", "Ben", "Chen", "Dara", "Eli", "Farah"])
        items = rng.choice(["apples", "books", "coins", "pens", "stamps"])
        change = rng.choice(["buys {} more", "gives {} away", "finds {} more", "loses {}"])
        yield (
            f"{name} has {rng.randint(20, 90)} {items} and {change.format(rng.randint(2, 19))}. "
            f"How many {items} does {name} have now? Explain step by step."
        )


@pytest.fixture(scope="module")
def reference():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def encode_question():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return lambda question: tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_dict=False
    )


@pytest.fixture(scope="module")
def gsm8k(request):
    return request.config.getoption("--gsm8k")


@pytest.fixture(scope="module")
def prompts(gsm8k, encode_question):
    questions = generate_word_problems(0, NUM_PROMPTS)
    if gsm8k:
        lines = Path(gsm8k).read_text(encoding="utf-8-sig").splitlines()[:NUM_PROMPTS]
        questions = [json.loads(line)["question"] for line in lines]
    return list(map(encode_question, questions))


@pytest.fixture(scope="module")
def expected(reference, prompts):
    def generate_reference(prompt, count):
        ids, settings = torch.tensor([prompt]), {"do_sample": False, "eos_token_id": -1}
        text = reference.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **settings
        )
        return text[0, len(prompt) :].tolist()

    return list(map(generate_reference, prompts, OUTPUT_LENS))


@pytest.fixture(scope="module")
def mtp_head(tmp_path_factory, reference, encode_question, prompts):
    """SmolLM2 has no MTP head, so briefly train one on its answers to other questions."""
    from trtllm_dyndraft.distill.fitting import train_head
    from trtllm_dyndraft.distill.training import Recipe

    questions = [
        ids for ids in map(encode_question, generate_word_problems(1, 24)) if ids not in prompts
    ]
    with LLM(MODEL, engine="embedded", dtype="float32") as llm:
        answers = get_output_tokens(generate_greedy(llm, questions, 64))
    texts = [question + answer for question, answer in zip(questions, answers, strict=True)]
    directory = tmp_path_factory.mktemp("mtp")
    train_head(reference, texts, directory, "mtp", Recipe(epochs=6, batch_tokens=384))
    return directory


@pytest.mark.parametrize(
    ("dynamic", "lengths"),
    [({"draft_len_schedule": {2: 3, 5: 2, 8: 1}}, {0, 1, 2, 3}), ({"max_concurrency": 6}, {0, 3})],
    ids=["schedule", "max_concurrency"],
)
@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_outputs_and_acceptance(request, prompts, expected, gsm8k, kind, dynamic, lengths):
    if kind == "eagle3":
        spec, min_rate = (
            Eagle3DecodingConfig(speculative_model=HEAD, max_draft_len=3, **dynamic),
            0.25,
        )
    else:
        head = request.getfixturevalue("mtp_head")
        spec = MTPDecodingConfig(speculative_model=head, max_draft_len=3, **dynamic)
        min_rate = 0.02 if gsm8k else 0.1  # It has seen only our own word problems.
    with LLM(MODEL, engine="embedded", dtype="float32", speculative_config=spec) as llm:
        results, stats = (
            generate_greedy(llm, prompts, OUTPUT_LENS, ignore_eos=True),
            llm.get_stats(),
        )
    assert get_output_tokens(results) == expected
    assert {entry["runtimeDraftLen"] for entry in stats} == lengths
    drafted, accepted = sum_draft_counts(stats)
    assert min_rate < accepted / drafted < 1


def test_auto_trees_and_overlap_keep_the_output(prompts, expected):
    spec = Eagle3DecodingConfig(speculative_model=HEAD, max_draft_len=4, draft_len_schedule="auto")
    options = {"disable_overlap_scheduler": False, "max_num_tokens": 160, "max_batch_size": 6}
    with LLM(MODEL, engine="embedded", dtype="float32", speculative_config=spec, **options) as llm:
        assert (
            get_output_tokens(generate_greedy(llm, prompts, OUTPUT_LENS, ignore_eos=True))
            == expected
        )
        force_draft_lens(llm, [(4, 12), 0, 4, (2, 3), 1])
        assert (
            get_output_tokens(generate_greedy(llm, prompts, OUTPUT_LENS, ignore_eos=True))
            == expected
        )
        assert sum_draft_counts(llm.get_stats())[1] > sum(OUTPUT_LENS) / 4
