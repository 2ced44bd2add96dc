"""The generated dialogues and their hidden states, compared with transformers."""

import gc
import math
import random
import weakref

import pytest
import torch

from tests.byte_model import BOS, EOS, create_byte_tokenizer
from tests.tiny_models import load_reference
from tests.unittest.distill.conftest import write_model
from trtllm_dyndraft import LLM
from trtllm_dyndraft.distill import data_generation, pipeline
from trtllm_dyndraft.distill.data_generation import DataGenerator
from trtllm_dyndraft.distill.prompt_template import PromptTemplate

STOP_IDS = frozenset({*range(8), EOS})
SUFFIX = [EOS, *b"[assistant]"]


def start_engine(model):
    return LLM(model, engine="embedded", device="cpu", skip_tokenizer_init=True, max_seq_len=80)


@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", {}), ("mistral", {"sliding_window": 12}), ("qwen2", {}), ("qwen3", {})],
)
@torch.no_grad()
def test_greedy_answers_and_their_states_equal_transformers(tmp_path, monkeypatch, family, config):
    monkeypatch.setattr(data_generation, "MAX_ANSWER_TEMPERATURE", 0)
    reference = load_reference(write_model(tmp_path, family=family, num_hidden_layers=8, **config))
    template, prompts = (
        PromptTemplate(create_byte_tokenizer(), STOP_IDS),
        ["ab" * n for n in range(1, 9)],
    )
    with start_engine(tmp_path) as llm:
        samples = DataGenerator(llm, template, torch.float32, math.inf).generate_samples(prompts, 0)

    assert min(map(len, samples)) < 80, "some answers must end at a stop token"
    for text, sample in zip(prompts, samples, strict=True):
        prompt = [BOS, *b"[user]", *text.encode(), *SUFFIX]
        output = reference(sample.tokens[None], output_hidden_states=True)
        *answer, next_token = output.logits[0, len(prompt) - 1 :].argmax(-1).tolist()
        assert sample.tokens.tolist() == prompt + answer
        assert not STOP_IDS.intersection(answer)
        assert next_token in STOP_IDS or len(sample) == 80
        expected = torch.stack([output.hidden_states[i][0] for i in (2, 4, 5, 8)], dim=1)
        torch.testing.assert_close(sample.states, expected, atol=2e-3, rtol=1e-3)


def test_a_question_ends_with_the_suffix_at_a_stop_token_or_at_its_limit(monkeypatch, model):
    monkeypatch.setattr(data_generation, "MAX_QUESTION_LEN", 12)
    monkeypatch.setattr(data_generation, "PROMPT_PREFIXES", ["Why"])
    template, start = PromptTemplate(create_byte_tokenizer(), STOP_IDS), [BOS, *b"[user]Why"]
    with start_engine(model) as llm:
        generator = DataGenerator(llm, template, torch.float32, math.inf)
        dialogues, repeated = (
            generator.generate_dialogues([None] * 16, random.Random(0)) for _ in range(2)
        )
    assert dialogues == repeated
    question_lens = set()
    for tokens in dialogues:
        end = tokens.index(EOS)
        assert (tokens[: len(start)], tokens[end : end + len(SUFFIX)]) == (start, SUFFIX)
        assert not STOP_IDS.intersection(tokens[:end] + tokens[end + 1 :])
        question_lens.add(end - len(start))
    assert min(question_lens) < max(question_lens) == 12


def test_the_targets_layers_are_freed_before_the_training(mocker, model, distill):
    from_decoder, decoders = pipeline.FrozenTarget.from_decoder, []

    def track_decoder(decoder):
        decoders.append(weakref.ref(decoder))
        return from_decoder(decoder)

    def count_live_decoders(*_):
        gc.collect()
        return sum(reference() is not None for reference in decoders)

    mocker.patch.object(pipeline, "fit_head", count_live_decoders)
    with pytest.MonkeyPatch.context() as patch:  # A mock would keep its arguments alive.
        patch.setattr(pipeline.FrozenTarget, "from_decoder", track_decoder)
        assert distill(model).endswith(" 0.00\n")
    assert len(decoders) == 1
