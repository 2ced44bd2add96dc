import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import completion_create_params
from openai.types.chat import ChatCompletionStreamOptionsParam
from openai.types.chat import completion_create_params as chat_create_params

from trtllm_dyndraft.config.sampling import SamplingParams
from trtllm_dyndraft.serve.errors import ApiError
from trtllm_dyndraft.serve.protocol import ChatRequest, CompletionRequest, StreamOptions

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}


def parse_completion(**fields):
    return CompletionRequest.from_json(json.dumps({"prompt": "Hello"} | fields).encode())


def parse_chat(**fields):
    return ChatRequest.from_json(json.dumps({"messages": HELLO} | fields).encode())


@pytest.mark.parametrize("parse", [parse_completion, parse_chat])
def test_a_bare_request_samples_and_may_use_the_rest_of_the_context(parse):
    params = parse().to_sampling_params()
    assert (params.temperature, params.max_tokens, params.logprobs) == (1.0, None, None)
    assert params.add_special_tokens == (parse is parse_completion)


@pytest.mark.parametrize("parse", [parse_completion, parse_chat])
def test_sampling_fields_reach_the_engine(parse):
    fields = {"temperature": 0, "n": 2, "seed": 7, "ignore_eos": True, "max_draft_len": 0}
    fields |= {"prompt_ignore_length": 3}
    params = parse(**fields, stop="END", logit_bias={"5": -100}).to_sampling_params()
    assert {key: getattr(params, key) for key in fields} == fields
    assert (params.stop_strings, params.logit_bias) == (["END"], {5: -100})


@pytest.mark.parametrize("parse", [parse_completion, parse_chat])
def test_null_and_disabled_features_mean_the_default(parse):
    fields = dict.fromkeys(["stop", "n", "temperature", "logprobs", "tools", "stream_options"])
    fields |= {"tool_choice": "none", "response_format": {"type": "text"}, "user": "u"}
    assert (
        parse(**fields, best_of=1, echo=False).to_sampling_params() == parse().to_sampling_params()
    )


@pytest.mark.parametrize("parse", [parse_completion, parse_chat])
@pytest.mark.parametrize(
    "fields",
    [
        {"verbosity": "low"},
        {"prompt_cache_retention": "24h"},
        {"reasoning_effort": "none"},
        {"top_k": -1},
        {"priority": 0},
        {"priority": 0.5},
        {"conversation_params": {"conversation_id": "a"}},
        {"top_p_min": 0.0, "length_penalty": 1.0, "early_stopping": False},
    ],
    ids=str,
)
def test_a_value_without_effect_is_accepted(parse, fields):
    assert parse(**fields).to_sampling_params() == parse().to_sampling_params()


@pytest.mark.parametrize("parse", [parse_completion, parse_chat])
@pytest.mark.parametrize(
    ("name", "value"),
    [("reasoning_effort", "high"), ("top_p_min", 0.1), ("moderation", {}), ("bad", ["a"])],
)
def test_an_unsupported_value_is_reported_as_such(parse, name, value):
    with pytest.raises(ApiError, match=f"{name}=.* is not supported by the embedded engine"):
        parse(**{name: value})


# The fields that TensorRT-LLM 1.3.0rc24 adds to OpenAI's.
TRTLLM_FIELDS = """add_special_tokens best_of conversation_params disaggregated_params
early_stopping echo ignore_eos include_stop_str_in_output length_penalty lora_request min_p
min_tokens priority prompt_ignore_length repetition_penalty response_format skip_special_tokens
spaces_between_special_tokens stop_token_ids thinking_token_budget top_k top_p_min
truncate_prompt_tokens use_beam_search"""
TRTLLM_COMPLETION_FIELDS = "detokenize return_context_logits"
TRTLLM_CHAT_FIELDS = """add_generation_prompt agent_hierarchy cache_salt chat_template
chat_template_kwargs documents media_io_kwargs mm_processor_kwargs prompt_token_ids
prompt_token_ids_b64"""


@pytest.mark.parametrize(
    ("parse", "openai_params", "trtllm_fields"),
    [
        (parse_completion, completion_create_params, TRTLLM_COMPLETION_FIELDS),
        (parse_chat, chat_create_params, TRTLLM_CHAT_FIELDS),
    ],
    ids=["completion", "chat"],
)
def test_no_field_of_openai_or_trtllm_is_unknown(parse, openai_params, trtllm_fields):
    params_type = openai_params.CompletionCreateParamsStreaming
    openai_fields = params_type.__required_keys__ | params_type.__optional_keys__
    assert {"stream", "temperature"} < openai_fields
    for name in [*openai_fields, *TRTLLM_FIELDS.split(), *trtllm_fields.split()]:
        try:
            parse(**{name: "?"})
        except ApiError as error:
            assert "unknown field" not in error.message
    assert ChatCompletionStreamOptionsParam.__optional_keys__ <= StreamOptions.model_fields.keys()


@pytest.mark.parametrize("name", ["guided_json", "bad_words", "moderatio"])
def test_only_a_close_and_supported_field_is_suggested(name):
    with pytest.raises(ApiError, match=f"^unknown field '{name}'$"):
        parse_chat(**{name: 1})


@pytest.mark.parametrize(
    "fields", [{"refusal": "No"}, {"content": [{"type": "refusal", "refusal": "No"}]}]
)
def test_a_refusal_is_the_content_of_its_message(fields):
    assert parse_chat(messages=[{"role": "assistant"} | fields]).messages[0].content == "No"


def test_chat_has_its_own_fields_for_logprobs_and_length():
    params = parse_chat(logprobs=True, top_logprobs=3, max_completion_tokens=9).to_sampling_params()
    assert (params.logprobs, params.max_tokens) == (3, 9)
    assert parse_chat(logprobs=True).to_sampling_params().logprobs == 0


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("a", ["a"]), ([1, 2], [[1, 2]]), (["a", "1"], ["a", "1"]), ([[1], [2, 3]], [[1], [2, 3]])],
)
def test_each_form_of_prompt_becomes_a_list(prompt, prompts):
    assert parse_completion(prompt=prompt).prompt == prompts


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert parse_chat(messages=[{"role": "user", "content": parts}]).messages[0].content == "a\nb"


@pytest.mark.parametrize(
    ("parse", "fields", "param"),
    [
        (parse_completion, {"prompt": None}, "prompt"),
        (parse_completion, {"prompt": [1, "a"]}, "prompt"),
        (parse_completion, {"prompt": [True]}, "prompt"),
        (parse_completion, {"prompt": [2**64]}, "prompt"),
        (parse_chat, {"prompt_token_ids": [-(2**64)]}, "prompt_token_ids[0]"),
        (parse_completion, {"temperature": -1}, "temperature"),
        (parse_completion, {"max_tokens": 0}, "max_tokens"),
        (parse_completion, {"max_draft_len": -1}, "max_draft_len"),
        (parse_completion, {"logprobs": -1}, "logprobs"),
        (parse_completion, {"max_tokens": True}, "max_tokens"),
        (parse_completion, {"n": 0}, "n"),
        (parse_completion, {"n": True}, "n"),
        (parse_chat, {"logprobs": True, "top_logprobs": True}, "top_logprobs"),
        (parse_completion, {"best_of": 3}, "best_of"),
        (parse_completion, {"suffix": "!"}, "suffix"),
        (parse_completion, {"stop": ["a", ""]}, "stop[1]"),
        (parse_completion, {"stop": ["a"] * 65}, "stop"),
        (parse_completion, {"stop_token_ids": [1] * 1025}, "stop_token_ids"),
        (parse_completion, {"logit_bias": {"1": "high"}}, "logit_bias.1"),
        (parse_completion, {"stream_options": {"usage": True}}, "stream_options.usage"),
        (parse_chat, {"messages": []}, "messages"),
        (parse_chat, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (parse_chat, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content"),
        (
            parse_chat,
            {"messages": [*HELLO, {"role": "function", "content": ""}]},
            "messages[1].role",
        ),
        (parse_chat, {"messages": [HELLO[0] | {"tool_calls": [TOOL]}]}, "messages[0]"),
        (parse_chat, {"messages": [HELLO[0] | {"audio": {"id": "1"}}]}, "messages[0].audio"),
        (parse_chat, {"top_k": -2}, "top_k"),
        (parse_chat, {"tools": [TOOL, TOOL]}, "tools"),
        (parse_chat, {"tools": [{"type": "custom"}]}, "tools[0].type"),
        (parse_chat, {"tools": [{"function": {"name": 'a"'}}]}, "tools[0].function.name"),
        (parse_chat, {"tool_choice": TOOL}, "tool_choice"),
        (parse_chat, {"tool_choice": "any"}, "tool_choice"),
        (parse_chat, {"cache_salt": " "}, "cache_salt"),
        (parse_completion, {"guided_decoding": {"regex": "a"}}, "guided_decoding"),
        (parse_chat, {"tool_choice": "required"}, "tool_choice"),
        (parse_chat, {"response_format": {"type": "regex"}}, "response_format"),
        (parse_chat, {"response_format": {"schema": {}}}, "response_format"),
        (parse_chat, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (parse_chat, {"echo": True}, "echo"),
        (parse_chat, {"top_logprobs": 2}, "top_logprobs"),
    ],
)
def test_an_invalid_or_unsupported_value_is_a_400_that_names_the_field(parse, fields, param):
    with pytest.raises(ApiError) as caught:
        parse(**fields).to_sampling_params()
    assert (caught.value.status, caught.value.param) == (400, param)
    assert param in caught.value.message


@pytest.mark.parametrize(
    ("parse", "field", "value"),
    [
        (parse_completion, "prompt", [[1]] * 20_000),
        (parse_completion, "synthetic_acceptance_rates", ["a"] * 20_000),
        (parse_chat, "messages", HELLO * 6000),
        (parse_chat, "documents", [dict.fromkeys(range(20_000), 1)]),
    ],
    ids=["prompts", "list", "messages", "nested"],
)
def test_a_field_with_too_many_values_is_rejected_before_they_are_checked(parse, field, value):
    with pytest.raises(ApiError, match=f"{field} holds more than 16384 values"):
        parse(**{field: value})


def test_token_ids_are_not_counted_as_values():
    ids = [1] * 20_000
    assert parse_completion(prompt=ids).prompt == parse_completion(prompt=[ids]).prompt == [ids]
    assert parse_chat(prompt_token_ids=ids).prompt_token_ids == ids


def test_a_typo_names_the_nearest_field():
    with pytest.raises(ApiError, match=r"'max_draft_length'.*'max_draft_len'"):
        parse_completion(max_draft_length=1)


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 9999],
    ids=["empty", "list", "not utf-8", "half a character", "nan", "deep"],
)
def test_a_body_that_is_no_json_object_is_a_400(body):
    with pytest.raises(ApiError, match="JSON"):
        CompletionRequest.from_json(body)


def test_a_body_saved_on_windows_reads_the_same():
    assert (
        CompletionRequest.from_json(b'\xef\xbb\xbf{\r\n"prompt": "Hello"}\r\n')
        == parse_completion()
    )


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "text", "1"]), inner)
    ),
    max_leaves=5,
)
FIELDS = sorted({*SamplingParams.model_fields, *ChatRequest.model_fields, "prompt", "tools"})


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from([parse_completion, parse_chat]), st.sampled_from(FIELDS), JSON)
def test_any_value_in_any_field_is_accepted_or_rejected_with_a_400(parse, field, value):
    try:
        assert isinstance(parse(**{field: value}).to_sampling_params(), SamplingParams)
    except ApiError as error:
        assert error.status == 400
        assert error.param is not None or "JSON" in error.message
