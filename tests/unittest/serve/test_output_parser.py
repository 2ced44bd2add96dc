import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trtllm_dyndraft.serve.output_formats import TOOL_FORMATS
from trtllm_dyndraft.serve.output_parser import OutputParser, OutputSyntax

CALL = '{"name": "f", "arguments": {"a": "}\\"</tool_call>"}}'
PARSED_CALL = ("f", '{"a": "}\\"</tool_call>"}')


def parse_chunks(chunks, format_name, finish_reason="stop", **options):
    """Return (kind or function name, text) for each run of segments."""
    syntax = OutputSyntax(
        tool_format=TOOL_FORMATS.get(format_name), function_names={"f", "g"}, **options
    )
    parser, runs, kind = OutputParser(syntax), [], None
    for index, chunk in enumerate(chunks, 1):
        for segment in parser.parse_chunk(chunk, finish_reason if index == len(chunks) else None):
            if segment.name or segment.kind != kind:
                runs.append([segment.name or segment.kind, ""])
            kind = segment.kind
            runs[-1][1] += segment.text
    return [tuple(run) for run in runs]


@pytest.mark.parametrize(
    ("format_name", "text", "expected"),
    [
        (
            "qwen3",
            f'Hi.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{{"name":"g"}}</tool_call>\nBye',
            [("content", "Hi."), PARSED_CALL, ("g", "{}"), ("content", "Bye")],
        ),
        ("qwen3", '<tool_call>{"arguments": {"é":1}, "name": "g"}', [("g", '{"é": 1}')]),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a', [("f", '{"a')]),
        ("mistral", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "1"}}, {CALL}]', [PARSED_CALL] * 2),
        ("llama3", f'{CALL}; {{"name": "g", "parameters": {{}}}}', [PARSED_CALL, ("g", "{}")]),
        ("llama3", '{"type": "function", "name": "g", "parameters": {}}', [("g", "{}")]),
    ],
)
def test_calls_are_parsed(format_name, text, expected):
    assert parse_chunks([text], format_name) == parse_chunks(text, format_name) == expected


@pytest.mark.parametrize(
    ("format_name", "text"),
    [
        ("qwen3", "a <tool_call> b <tool_ "),
        ("qwen3", '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>'),
        ("qwen3", "<tool_call>{invalid}</tool_call>"),
        ("llama3", ' {"name": "f", "age": 3} and more'),
        ("llama3", f"For example: {CALL}"),
        (None, "<think>a</think>"),
    ],
)
def test_other_text_is_unchanged_content(format_name, text):
    assert parse_chunks(text, format_name) == [("content", text)]


@pytest.mark.parametrize("suffix", ["", "\n</tool_", '\n</tool_call>\n<tool_call>\n{"na'])
def test_truncated_markup_after_a_call_is_not_content(suffix):
    assert parse_chunks(f"<tool_call>{CALL}{suffix}", "qwen3", "length") == [PARSED_CALL]


def test_without_parallel_calls_only_the_first_is_returned():
    assert parse_chunks([f"{CALL};{CALL}"], "llama3", allows_parallel_calls=False) == [PARSED_CALL]


def test_arguments_are_streamed_before_the_call_ends():
    parser = OutputParser(OutputSyntax(tool_format=TOOL_FORMATS["llama3"], function_names={"f"}))
    assert parser.parse_chunk('{"name": "f", "parameters": {', None)[0].name == "f"
    assert parser.parse_chunk('"a": "b', None)[0].text == '"a": "b'


@pytest.mark.parametrize(
    ("text", "starts_in_reasoning", "expected"),
    [
        (f"<think>\n{CALL}\n</think>\n\n{CALL}", False, [("reasoning", CALL), PARSED_CALL]),
        ("a</think>b", True, [("reasoning", "a"), ("content", "b")]),
        ("<think>a</thi", True, [("reasoning", "a</thi")]),
        ("a <think>b</think>", False, [("content", "a <think>b</think>")]),
    ],
)
def test_reasoning_is_separated(text, starts_in_reasoning, expected):
    options = {"has_reasoning": True, "starts_in_reasoning": starts_in_reasoning}
    assert parse_chunks(text, "llama3", **options) == expected


FRAGMENTS = [
    *(
        text
        for entry in TOOL_FORMATS.values()
        for text in (entry.start, entry.separator, entry.end)
    ),
    *["<think>", "</think>", CALL, CALL, '{"name": "g", "parameters": {', '{"name": "h"', " " * 20],
    *'{}",\\<[ \né',
]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from(list(TOOL_FORMATS)),
    st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join),
    st.lists(st.integers(0, 200)).map(sorted),
    st.tuples(st.booleans(), st.booleans(), st.booleans(), st.sampled_from(["stop", "length"])),
)
def test_any_split_of_the_text_gives_the_same_result(format_name, text, offsets, flags):
    has_start, has_reasoning, starts_in_reasoning, finish_reason = flags
    text = TOOL_FORMATS[format_name].start * has_start + text
    options = {"has_reasoning": has_reasoning, "starts_in_reasoning": starts_in_reasoning}
    options["finish_reason"] = finish_reason
    chunks = [text[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]
    expected = parse_chunks([text], format_name, **options)
    assert parse_chunks(chunks, format_name, **options) == expected
    assert parse_chunks([*text, ""], format_name, **options) == expected


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.sampled_from(list(TOOL_FORMATS)),
    st.lists(st.dictionaries(st.sampled_from(FRAGMENTS), st.text()), min_size=1, max_size=3),
)
def test_any_arguments_survive_parsing(format_name, arguments):
    tool_format = TOOL_FORMATS[format_name]
    calls = [json.dumps({"name": "f", tool_format.arguments_key: entry}) for entry in arguments]
    text = tool_format.start + tool_format.separator.join(calls) + tool_format.end
    assert parse_chunks(text, format_name) == [("f", json.dumps(entry)) for entry in arguments]
