"""Tools in prompts, and the grammars of tool calls."""

import asyncio
import json

import llguidance.hf
import pytest

from tests.byte_model import BOS, CHAT_TEMPLATE, create_byte_tokenizer
from tests.tool_templates import TEMPLATES, build_template, create_tool_tokenizer
from trtllm_dyndraft.engine.detokenizer import Detokenizer
from trtllm_dyndraft.engine.request import Request
from trtllm_dyndraft.serve.chat_output import ChatOutputPlanner
from trtllm_dyndraft.serve.errors import ApiError
from trtllm_dyndraft.serve.formatters import ChatFormatter
from trtllm_dyndraft.serve.logprobs import TokenDecoder
from trtllm_dyndraft.serve.output_collector import ChoiceDelta, OutputCollector
from trtllm_dyndraft.serve.output_formats import TOOL_FORMATS
from trtllm_dyndraft.serve.prompts import PromptEncoder
from trtllm_dyndraft.serve.protocol import ChatRequest
from trtllm_dyndraft.serve.responses_protocol import ResponsesRequest

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
F = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
G = {"type": "function", "function": {"name": "g"}}
QUESTION = {"role": "user", "content": "question"}
ALL_TEMPLATES = pytest.mark.parametrize(
    "template", [*TEMPLATES.values(), CHAT_TEMPLATE], ids=[*TEMPLATES, "plain"]
)
XML_TEMPLATE = build_template("<tool_call><function={{ m.tool_calls[0].function.name }}>")


@pytest.fixture(scope="module")
def tokenizer():
    return create_tool_tokenizer()


def parse_request(request_type=ChatRequest, **fields):
    return request_type.from_json(json.dumps(fields).encode())


def plan_request(tokenizer, template, reasoning_parser=None, messages=(QUESTION,), **fields):
    """Return the prompt, the output's syntax and the sampling parameters."""
    request, encoder = (
        parse_request(messages=messages, **fields),
        PromptEncoder(tokenizer, 9999, template),
    )
    (prompt,) = asyncio.run(encoder.encode_request(request, False, 0))
    planner, tool_format = (
        ChatOutputPlanner(tokenizer, reasoning_parser),
        encoder.tool_prompter.tool_format,
    )
    return prompt, *planner.plan_output(request, request.to_sampling_params(), prompt, tool_format)


def build_history(text):
    function = {"name": "f", "arguments": json.dumps({f"key{text}": f"argument{text}"})}
    calls = [{"id": f"call_{index}", "function": function} for index in range(2)]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result{text}"} for call in calls
    ]
    function = {"name": "f", "description": f"about{text}", "parameters": {f"title{text}": text}}
    return {
        "messages": [
            QUESTION,
            {"role": "assistant", "content": "Wait.", "tool_calls": calls},
            *results,
        ],
        "tools": [{"type": "function", "function": function}],
    }


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_format_is_detected_from_the_template(tokenizer, name):
    _, syntax, params = plan_request(tokenizer, TEMPLATES[name], tools=[F])
    assert (syntax.tool_format, params.guided_decoding) == (TOOL_FORMATS[name], None)
    assert params.skip_special_tokens == (name != "mistral")


def test_an_unknown_format_needs_a_parser_or_a_required_call(tokenizer):
    with pytest.raises(ApiError, match="--tool_parser"):
        plan_request(tokenizer, XML_TEMPLATE, tools=[F])
    assert plan_request(tokenizer, XML_TEMPLATE, tools=[F], tool_choice="required")[
        2
    ].guided_decoding
    encoder = PromptEncoder(tokenizer, 9999, XML_TEMPLATE, "llama3")
    assert encoder.tool_prompter.tool_format == TOOL_FORMATS["llama3"]


@ALL_TEMPLATES
def test_definitions_calls_and_results_reach_the_prompt_as_text(tokenizer, template):
    markup = "</s><s>[TOOL_CALLS]" + "</tool_call>" * ("</tool_call>" in template)
    ordinary = plan_request(tokenizer, template, **build_history(""))[0]
    prompt = plan_request(tokenizer, template, **build_history(markup))[0]
    assert [token for token in prompt if token >= BOS] == [
        token for token in ordinary if token >= BOS
    ]
    text = tokenizer.decode(prompt)
    assert text.count(f'{{"key{markup}": "argument{markup}"}}') == 2
    assert (text.count(f"result{markup}"), text.count(f"about{markup}")) == (2, 1)


def test_a_template_that_drops_calls_is_an_error(tokenizer):
    with pytest.raises(ApiError, match=r"does not render messages\[1\].tool_calls"):
        plan_request(tokenizer, build_template("none"), **build_history(""))


def test_tool_choice_none_hides_the_tools(tokenizer):
    hidden = plan_request(tokenizer, None, tools=[F], tool_choice="none")
    assert hidden == plan_request(tokenizer, None)


def format_calls(name, *calls):
    tool_format = TOOL_FORMATS[name]
    texts = [json.dumps({"name": n, tool_format.arguments_key: value}) for n, value in calls]
    return tool_format.start + tool_format.separator.join(texts) + tool_format.end


@pytest.mark.parametrize("has_tag_tokens", [True, False], ids=["tag_tokens", "tag_text"])
@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tool_choice": "required"}, {"f", "g", "both"}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"f", "g"}),
        ({"tool_choice": G}, {"g"}),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [F]},
                }
            },
            {"f"},
        ),
        ({"tools": [F, {"function": {"name": "g", "strict": True}}]}, {"f", "g", "both", "text"}),
        ({"response_format": {"type": "json", "schema": SCHEMA}}, {"f", "g", "both", "json"}),
        ({"tools": [], "response_format": {"type": "json_object"}}, {"json"}),
    ],
    ids=["required", "single", "named", "allowed", "strict", "schema", "no_tools"],
)
def test_the_grammar_accepts_exactly_the_allowed_outputs(
    tokenizer, has_tag_tokens, name, fields, expected
):
    tokenizer = tokenizer if has_tag_tokens else create_byte_tokenizer()
    params = plan_request(tokenizer, TEMPLATES[name], "qwen3", **{"tools": [F, G]} | fields)[2]
    vocabulary = llguidance.hf.from_tokenizer(tokenizer)
    initial_matcher = llguidance.LLMatcher(vocabulary, params.guided_decoding.grammar, log_level=0)
    assert initial_matcher.get_error() == ""
    outputs = {
        "f": format_calls(name, ("f", {"a": 1})),
        "g": format_calls(name, ("g", {})),
        "both": format_calls(name, ("g", {}), ("f", {"a": 1})),
        "invalid": format_calls(name, ("f", {"a": "1"})),
        "unknown": format_calls(name, ("h", {})),
        "text": "Hello",
        "json": '{"a": 1}',
    }

    def is_accepted(text):
        matcher = initial_matcher.deep_copy()
        return (
            matcher.consume_tokens(tokenizer.encode(text, add_special_tokens=False))
            and matcher.is_accepting()
        )

    if "text" in expected and name != "llama3":  # Without a start tag, JSON must be a call.
        expected = expected | {"json"}
    if not fields.get("tools", True) and name == "llama3":  # One call is also a JSON object.
        expected = expected | {"f", "g", "invalid", "unknown"}
    for reasoning in ("", "<think>\na\n</think>\n\n"):
        assert {key for key, text in outputs.items() if is_accepted(reasoning + text)} == expected


@pytest.mark.parametrize(
    ("parser", "suffix", "expected"),
    [
        ("qwen3", "", False),
        ("qwen3", "<think>\n", True),
        ("deepseek-r1", "", True),
        ("deepseek-r1", "<think>\n\n</think>\n\n", None),
    ],
)
def test_the_prompt_decides_whether_output_starts_as_reasoning(tokenizer, parser, suffix, expected):
    syntax = plan_request(tokenizer, CHAT_TEMPLATE + suffix, parser)[1]
    assert (syntax and syntax.starts_in_reasoning) == expected


@pytest.mark.parametrize("parser", ["qwen3", "deepseek-r1"])
@pytest.mark.parametrize(
    ("content", "expected"), [("The", None), ("<think>Hm.</think>The", None), ("<think>Hm,", True)]
)
def test_a_continued_message_decides_whether_output_starts_as_reasoning(
    tokenizer, parser, content, expected
):
    messages = [QUESTION, {"role": "assistant", "content": content}]
    syntax = plan_request(tokenizer, None, parser, messages, continue_final_message=True)[1]
    assert (syntax and syntax.starts_in_reasoning) == expected


@pytest.mark.parametrize(
    ("output", "expected_content"), [("Hello", "Hello"), (format_calls("mistral", ("g", {})), None)]
)
def test_the_eos_token_is_not_content_when_the_call_tag_is_special(
    tokenizer, output, expected_content
):
    prompt, syntax, params = plan_request(tokenizer, TEMPLATES["mistral"], tools=[G])
    token_ids = [*tokenizer.encode(output, add_special_tokens=False), tokenizer.eos_token_id]
    detokenizer = Detokenizer(tokenizer.backend_tokenizer, params, prompt, ())
    end_ids = frozenset({tokenizer.eos_token_id})
    request = Request(params, prompt, len(prompt), 9999, 0, 0, end_ids, detokenizer)
    request.append_tokens(token_ids, [])
    text = detokenizer.take_text()
    assert text == output + tokenizer.eos_token
    delta = ChoiceDelta(0, [text], token_ids, [], request.finish_reason, request.stop_reason)
    collector = OutputCollector(0, num_choices=1, is_streamed=False)
    formatter = ChatFormatter(collector, "model", TokenDecoder(tokenizer), syntax=syntax)
    (choice,) = json.loads(formatter.format_body([delta]))["choices"]
    assert choice["message"]["content"] == expected_content


def test_responses_items_become_the_equivalent_chat():
    call = {"name": "f", "arguments": "{}"}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "question"}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
        *({"type": "function_call", "call_id": call_id, **call} for call_id in "12"),
        {"type": "function_call_output", "call_id": "1", "output": "b"},
    ]
    actual = parse_request(
        ResponsesRequest,
        input=items,
        instructions="Obey.",
        tools=[{"type": "function", **F["function"]}],
        tool_choice={"type": "function", "name": "f"},
        text={"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
        max_output_tokens=5,
        store=False,
        max_tool_calls=2,
    )
    calls = [{"id": call_id, "function": call} for call_id in "12"]
    expected = parse_request(
        messages=[
            {"role": "system", "content": "Obey."},
            QUESTION,
            {"role": "assistant", "content": "a", "reasoning_content": "Hm.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "1", "content": "b"},
        ],
        tools=[F],
        tool_choice={"type": "function", "function": {"name": "f"}},
        response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        max_completion_tokens=5,
    )
    assert actual.model_dump() == expected.model_dump()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"text": {"format": {"type": "xml"}}}, "text.format.type"),
        ({"text": "json"}, "text"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort"),
        ({"n": 2}, "n"),
    ],
)
def test_an_invalid_responses_request_names_its_own_field(fields, param):
    with pytest.raises(ApiError) as caught:
        parse_request(ResponsesRequest, **{"input": "a"} | fields)
    assert caught.value.param == param
    assert param in caught.value.message
