"""`trtllm-dyndraft serve` on a tiny model, driven by the official client against transformers."""

import runpy
import subprocess
import sys

import openai
import pytest
import torch
import yaml

from tests.byte_model import (
    BOS,
    EOS,
    create_byte_tokenizer,
    generate_reference_greedy,
    write_byte_model,
)
from tests.tiny_models import load_reference
from tests.unittest.serve.server_process import ROOT, start_model_server, wait_until
from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.config.yaml_loader import load_config

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai, of /v1/completions

MAX_SEQ_LEN, OUTPUT_LEN = 160, 48
PROMPT = "Grüße"
MESSAGES = [{"role": "user", "content": PROMPT}]
PROMPT_IDS = {
    "completion": [BOS, *PROMPT.encode()],
    "chat": [BOS, *f"[user]{PROMPT}".encode(), EOS, *b"[assistant]"],
}
ENDPOINTS = pytest.mark.parametrize("endpoint", PROMPT_IDS)
STREAM = pytest.mark.parametrize("stream", [False, True], ids=["non_streamed", "streamed"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("serve") / "bytes")


@pytest.fixture(scope="module")
def server(model):
    """The model drafts for itself, so that four tokens arrive at once."""
    spec = {"decoding_type": "Draft_Target", "speculative_model": str(model), "max_draft_len": 3}
    config = {
        "max_seq_len": 32,
        "stream_interval": 4,
        "kv_cache_config": {"max_tokens": 4096, "enable_partial_reuse": False},
        "speculative_config": spec | {"draft_len_schedule": {2: 3, 4: 1}},
    }
    (path := model.parent / "config.yaml").write_text(yaml.safe_dump(config))
    flags = ["--max_seq_len", MAX_SEQ_LEN, "--max-batch-size=8", "--tp_size", 1]
    with start_model_server(
        model, "--engine", "embedded", "--extra_llm_api_options", path, *flags
    ) as server:
        yield server


@pytest.fixture(scope="module")
def expected(model):
    reference = load_reference(model)
    return {
        endpoint: generate_reference_greedy(reference, ids, OUTPUT_LEN)
        for endpoint, ids in PROMPT_IDS.items()
    }


def decode_tokens(tokens):
    return create_byte_tokenizer().decode(tokens, skip_special_tokens=True)


def send_request(server, endpoint, stream=False, **fields):
    """Return the parts of the response: its chunks, or its one body."""
    body = {
        "temperature": 0,
        "max_tokens": OUTPUT_LEN,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    options = {"model": "bytes", "stream": stream, "extra_body": body | fields}
    if stream:
        options["stream_options"] = {"include_usage": True}
    if endpoint == "chat":
        response = server.client.chat.completions.create(messages=MESSAGES, **options)
    else:
        response = server.client.completions.create(prompt=PROMPT, **options)
    return list(response) if stream else [response]


def get_choices(parts, index=0):
    return [choice for part in parts for choice in part.choices if choice.index == index]


def get_tokens(parts, index=0):
    return [token for choice in get_choices(parts, index) for token in choice.token_ids]


def get_text(parts):
    def get_content(choice):
        message = getattr(choice, "delta", None) or getattr(choice, "message", None)
        return message.content if message else choice.text

    return "".join(map(get_content, get_choices(parts)))


@ENDPOINTS
@STREAM
def test_a_greedy_response_is_that_of_transformers(server, expected, endpoint, stream):
    parts, expected_tokens = send_request(server, endpoint, stream), expected[endpoint][0]
    assert (get_tokens(parts), get_text(parts)) == (expected_tokens, decode_tokens(expected_tokens))
    assert get_choices(parts)[-1].finish_reason == "length"
    assert get_choices(parts)[-1].avg_decoded_tokens_per_iter > 3
    usage = parts[-1].usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(PROMPT_IDS[endpoint]), OUTPUT_LEN)
    assert {part.model for part in parts} == {"bytes"}


def test_a_stream_never_splits_a_character(server):
    """Only the bytes of "é" may be drawn, and the odd draft length cuts between them."""
    bias = dict.fromkeys("é".encode(), 100)
    parts = send_request(
        server, "chat", True, logit_bias=bias, temperature=5, seed=1, max_draft_len=2
    )
    assert get_text(parts) == decode_tokens(get_tokens(parts))
    assert get_text(parts).count("é") > 3


@ENDPOINTS
@STREAM
def test_no_part_of_a_stop_string_is_sent(server, expected, endpoint, stream):
    full_text = decode_tokens(expected[endpoint][0])
    for start in range(10, 14):
        stop = full_text[start : start + 6]
        parts = send_request(server, endpoint, stream, stop=[stop, full_text[:3] + "never"])
        assert get_text(parts) == full_text[: full_text.index(stop)]
        assert (get_choices(parts)[-1].finish_reason, get_choices(parts)[-1].stop_reason) == (
            "stop",
            stop,
        )


def test_a_response_ends_at_the_end_of_text_unless_that_is_ignored(server):
    parts = send_request(server, "chat", logit_bias={EOS: 100}, ignore_eos=False)
    assert (get_text(parts), get_choices(parts)[0].finish_reason) == ("", "stop")
    assert get_tokens(send_request(server, "chat", logit_bias={EOS: 100})) == [EOS] * OUTPUT_LEN


@ENDPOINTS
def test_a_seed_repeats_each_of_n_different_samples(server, endpoint):
    def draw_samples(stream, **fields):
        parts = send_request(server, endpoint, stream, n=3, temperature=1, max_tokens=12, **fields)
        return [tuple(get_tokens(parts, index)) for index in range(3)]

    first = draw_samples(False, seed=5)
    assert len(set(first)) == 3
    assert draw_samples(True, seed=5, max_draft_len=0) == first
    assert draw_samples(False, seed=6) != first


def test_each_choice_reports_its_own_tokens_per_iteration(server):
    """The choices stop at different lengths, and a step emits up to four tokens."""
    fields = {"n": 3, "best_of": 3, "temperature": 1, "seed": 5, "stop_token_ids": [*range(20)]}
    (response,) = send_request(server, "completion", **fields)
    assert len({choice.avg_decoded_tokens_per_iter for choice in response.choices}) > 1


def test_prompt_ignore_length_reaches_the_engine(server):
    fields = {"presence_penalty": -100, "max_tokens": 1, "prompt": [5, 6]}
    assert get_tokens(send_request(server, "completion", prompt_ignore_length=1, **fields)) == [6]
    assert get_tokens(send_request(server, "completion", prompt_ignore_length=2, **fields)) not in (
        [5],
        [6],
    )


@STREAM
def test_logprobs_are_those_of_transformers(server, expected, stream):
    parts = get_choices(send_request(server, "chat", stream, logprobs=True, top_logprobs=3))
    entries = [entry for part in parts for entry in part.logprobs.content]
    for entry, token, row in zip(entries, *expected["chat"], strict=True):
        assert entry.logprob == pytest.approx(float(row[token]), abs=1e-3)
        assert entry.bytes == [token] or token in (BOS, EOS)
        tops = [top.logprob for top in entry.top_logprobs]
        assert tops == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)

    parts = get_choices(send_request(server, "completion", stream, logprobs=2))
    tops = [list(top.values()) for part in parts for top in part.logprobs.top_logprobs]
    for top, row in zip(tops, expected["completion"][1], strict=True):
        assert top == pytest.approx(row.topk(2).values.tolist(), abs=1e-3)


def test_token_ids_and_texts_make_the_same_prompt(server, expected):
    parts = send_request(server, "completion", prompt=[PROMPT_IDS["chat"], PROMPT])
    assert [get_tokens(parts, index) for index in (0, 1)] == [
        expected["chat"][0],
        expected["completion"][0],
    ]


@STREAM
def test_echo_puts_the_prompt_first(server, expected, stream):
    echoed = get_text(send_request(server, "completion", stream, echo=True))
    assert echoed == PROMPT + decode_tokens(expected["completion"][0])


@STREAM
@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_with_logprobs_scores_the_prompt_as_transformers_does(
    server, model, stream, max_tokens
):
    fields = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "n": 2, "temperature": 1}
    parts = send_request(server, "completion", stream, prompt=[[5, 6], PROMPT], **fields)
    choices, prompt_ids = get_choices(parts, 3), PROMPT_IDS["completion"]
    tokens = prompt_ids + get_tokens(parts, 3)
    rows = load_reference(model)(torch.tensor([tokens])).logits[0].log_softmax(-1).detach()
    first, *actual = [value for choice in choices for value in choice.logprobs.token_logprobs]
    assert first is None
    assert actual == pytest.approx([float(rows[i, t]) for i, t in enumerate(tokens[1:])], abs=1e-3)
    assert choices[0].logprobs.text_offset[: len(prompt_ids)] == [0, 0, 1, 2, 3, 3, 4, 4]
    assert (choices[0].text[:5], get_choices(parts, 1)[0].text[:2]) == (PROMPT, "\x05\x06")
    assert (choices[-1].finish_reason, parts[-1].usage.completion_tokens) == (
        "length",
        4 * max_tokens,
    )


@pytest.mark.parametrize(
    "fields", [{"max_tokens": None}, {"max_tokens": 10**30}, {"max_completion_tokens": MAX_SEQ_LEN}]
)
def test_max_tokens_is_clamped_to_the_context(server, fields):
    (response,) = send_request(server, "chat", **fields)
    assert response.choices[0].finish_reason == "length"
    assert response.usage.total_tokens == MAX_SEQ_LEN


@pytest.mark.parametrize(("cap", "tokens_per_step"), [(0, 1), (1, 2)])
def test_a_request_caps_its_own_draft_length(server, expected, cap, tokens_per_step):
    parts = send_request(server, "completion", max_draft_len=cap)
    assert get_tokens(parts) == expected["completion"][0]
    assert (
        tokens_per_step - 0.1 < get_choices(parts)[0].avg_decoded_tokens_per_iter <= tokens_per_step
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": []}, "prompt"),
        ({"prompt": [[1], [258]]}, "prompt"),
        ({"prompt": [10**30]}, "prompt"),
        ({"prompt": "a" * MAX_SEQ_LEN}, "prompt"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"synthetic_acceptance_rates": [1.0]}, "synthetic_acceptance_rates"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
    ],
)
def test_what_the_engine_cannot_run_is_a_400_even_when_streamed(server, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        send_request(server, "completion", True, **fields)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("param", "value", "message"),
    [
        ("messages", [{"role": "user", "content": "a" * MAX_SEQ_LEN}], "no output capacity"),
        ("prompt_token_ids", [1] * MAX_SEQ_LEN, "no output capacity"),
        ("prompt_token_ids", [258], "outside"),
    ],
)
def test_a_rejected_chat_names_the_field_that_it_sent(server, param, value, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        send_request(server, "chat", False, **{param: value})
    assert caught.value.param == param


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": 10**30},
        {"seed": -1},
        {"top_k": 10**30},
        {"top_p": 0},
        {"temperature": 1e-300},
        {"temperature": 1e300},
        {"max_draft_len": 10**30},
        {"repetition_penalty": 1e300, "frequency_penalty": -1e300},
        {"logit_bias": {"1": 1e300, "2": -1e300}},
    ],
    ids=str,
)
def test_extreme_values_leave_the_engine_running(server, fields):
    assert (
        len(
            get_tokens(send_request(server, "chat", **{"temperature": 1, "max_tokens": 4} | fields))
        )
        == 4
    )


def test_both_kinds_of_metrics_agree_with_the_response(server):
    names = [f"trtllm_spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted")]
    wait_until(lambda: not server.get_iteration_stats())
    before = [server.get_metric(name) for name in names]
    send_request(server, "completion")
    iterations = server.get_iteration_stats()
    assert sum(entry["numEmittedTokens"] for entry in iterations) == OUTPUT_LEN
    assert {entry["runtimeDraftLen"] for entry in iterations} == {3}
    for name, start, key in zip(
        names, before, ["numDraftTokens", "numAcceptedTokens"], strict=True
    ):
        total = sum(entry["specDecodingStats"][key] for entry in iterations)
        assert server.get_metric(name) - start == total > OUTPUT_LEN / 2
    assert server.get_metric("trtllm_kv_cache_used_blocks") == 0


def test_tuning_keys_get_one_warning_and_prompts_no_mention(server):
    assert server.get_text("/health") == server.get_text("/health_generate") == ""
    (warning,) = [
        line for line in server.log.splitlines() if "WARNING" in line and "ignores" in line
    ]
    assert "stream_interval" in warning
    assert "kv_cache_config.enable_partial_reuse" in warning
    assert PROMPT not in server.log


def test_the_examples_run(server, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["openai_client.py", f"{server.url}/v1"])
    runpy.run_path(str(ROOT / "examples/openai_client.py"))
    assert "[max_draft_len=0: 1.00 tokens a step]" in capsys.readouterr().out
    config = EngineConfig(model="any", **load_config(ROOT / "examples/serve.yaml"))
    assert list(config.get_ignored_keys()) == []


def test_a_model_that_does_not_load_ends_the_command_with_one_line(tmp_path):
    command = ["-m", "trtllm_dyndraft", "serve", tmp_path, "--port", "0", "--engine", "embedded"]
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=120)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith("error: ")
    assert "config.json" in line
