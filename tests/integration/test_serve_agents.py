"""Tools, structured output, reasoning and the prefix cache, driven by the official client."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.byte_model import EOS
from tests.tiny_models import write_target
from tests.tool_templates import create_tool_tokenizer
from tests.unittest.serve.server_process import start_model_server

THINK_START, THINK_END = 260, 261
QUESTION = {"role": "user", "content": "Weather?"}
# The weights are random. The bias ends an output, without reasoning, as soon as its grammar allows.
BIAS = {EOS: 100, THINK_START: -100}
OPTIONS = {"model": "any", "temperature": 0, "extra_body": {"logit_bias": BIAS}}
STREAM = pytest.mark.parametrize("stream", [False, True], ids=["non_streamed", "streamed"])


class Weather(pydantic.BaseModel):
    city: Literal["Köln", "Oslo"]
    metric: bool


TOOL = openai.pydantic_function_tool(Weather)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory, tokenizer = tmp_path_factory.mktemp("agents"), create_tool_tokenizer()
    write_target(
        directory, vocab_size=len(tokenizer), eos_token_id=EOS, max_position_embeddings=1024
    )
    tokenizer.save_pretrained(directory)
    flags = "--engine embedded --reasoning_parser qwen3 --max_batch_size 4"
    with start_model_server(
        directory, *flags.split(), "--set", "kv_cache_config.max_tokens=8192"
    ) as server:
        yield server


def complete_chat(server, stream, messages=(QUESTION,), **fields):
    completions, fields = server.client.chat.completions, OPTIONS | fields
    if not stream:
        return completions.parse(messages=messages, **fields)
    with completions.stream(
        messages=messages, stream_options={"include_usage": True}, **fields
    ) as events:
        return events.get_final_completion()


def create_response(server, stream, **fields):
    if not stream:
        return server.client.responses.parse(**OPTIONS | fields)
    with server.client.responses.stream(**OPTIONS | fields) as events:
        deltas = [event.delta for event in events if event.type.endswith(".delta")]
        response = events.get_final_response()
    texts = [
        item.arguments if item.type == "function_call" else item.content[0].text
        for item in response.output
    ]
    assert "".join(deltas) == "".join(texts)
    return response


@STREAM
def test_a_tool_loop_completes(server, stream):
    first = complete_chat(server, stream, tools=[TOOL], tool_choice="required")
    (call,) = first.choices[0].message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls"
    assert isinstance(call.function.parsed_arguments, Weather)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    messages = [QUESTION, first.choices[0].message, result]
    second = complete_chat(server, stream, messages, tools=[TOOL], response_format=Weather)
    assert second.choices[0].finish_reason in ("stop", "tool_calls")
    assert second.usage.prompt_tokens > first.usage.total_tokens + len("Sunny")
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 64


def test_parallel_calls_are_the_same_streamed_and_whole(server):
    body = {"logit_bias": {EOS: -100, THINK_START: -100}}
    fields = {"tools": [TOOL], "tool_choice": "required", "max_tokens": 150, "extra_body": body}
    create = server.client.chat.completions.create
    (choice,) = create(messages=[QUESTION], **OPTIONS | fields).choices
    streamed = {}
    for chunk in create(messages=[QUESTION], stream=True, **OPTIONS | fields):
        for call in chunk.choices[0].delta.tool_calls or ():
            assert bool(call.id) == bool(call.function.name) == (call.index not in streamed)
            streamed[call.index] = streamed.get(call.index, "") + call.function.arguments
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("length", None)
    assert [call.function.arguments for call in calls] == list(streamed.values())
    assert len({call.id for call in calls}) == len(calls) >= 2


@STREAM
def test_reasoning_precedes_a_parsed_answer(server, stream):
    body = {"logit_bias": {THINK_START: 100, ord("x"): 80, THINK_END: 50}, "frequency_penalty": 2}
    body["presence_penalty"] = 40
    message = (
        complete_chat(server, stream, response_format=Weather, extra_body=body).choices[0].message
    )
    assert (message.reasoning_content, type(message.parsed)) == ("x", Weather)
    response = create_response(
        server, stream, input="Weather?", text_format=Weather, extra_body=body
    )
    assert (response.output[0].content[0].text, response.output_parsed) == ("x", message.parsed)
    assert response.usage.output_tokens_details.reasoning_tokens == 3


@STREAM
def test_a_tool_loop_completes_through_responses(server, stream):
    choice = {"type": "function", "name": "Weather"}
    first = create_response(server, stream, input=[QUESTION], tools=[TOOL], tool_choice=choice)
    (call,) = first.output
    assert (first.status, type(call.parsed_arguments)) == ("completed", Weather)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    second = create_response(server, stream, input=[QUESTION, call, result], text_format=Weather)
    assert isinstance(second.output_parsed, Weather)


def test_a_truncated_response_is_incomplete_and_has_the_text_of_the_chat(server):
    options = OPTIONS | {"extra_body": {"logit_bias": {ord("a"): 100}}}
    response = server.client.responses.create(input="Weather?", max_output_tokens=3, **options)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert (response.output_text, response.usage.output_tokens) == ("aaa", 3)


@pytest.mark.parametrize(
    "response_format",
    [{"type": "regex", "regex": "yes|no"}, {"type": "ebnf", "ebnf": 'root ::= "yes" | "no"'}],
    ids=["regex", "ebnf"],
)
def test_a_regex_or_a_grammar_constrains_a_completion(server, response_format):
    body = {"prompt": "Sunny?", "response_format": response_format}
    response = server.client.post("/completions", body=body, cast_to=str)
    assert json.loads(response)["choices"][0]["text"] in ("yes", "no")


@pytest.mark.parametrize(
    "schema", [{"type": "nothing"}, {"const": "a" * 2**21}], ids=["bad", "large"]
)
def test_an_invalid_schema_is_a_400_that_names_its_field(server, schema):
    schema = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    with pytest.raises(openai.BadRequestError) as caught:
        complete_chat(server, True, response_format=response_format)
    assert caught.value.param == "response_format"


def test_cache_hits_are_reported_and_stay_within_one_salt(server):
    def count_cached_tokens(salt):
        messages, body = [{"role": "user", "content": "a" * 200}], {"cache_salt": salt}
        response = server.client.chat.completions.create(
            model="any", messages=messages, max_tokens=1, extra_body=body
        )
        return response.usage.prompt_tokens_details.cached_tokens

    before = server.get_metric("trtllm_prompt_cached_tokens_total")
    first, other, repeated = map(count_cached_tokens, ["a", "b", "a"])
    assert first == other == 0 < 150 < repeated
    assert server.get_metric("trtllm_prompt_cached_tokens_total") == before + repeated
