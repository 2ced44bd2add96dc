import asyncio
import json
import math
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer, decoders, models

from tests.byte_model import create_byte_tokenizer
from trtllm_dyndraft.serve.formatters import ChatFormatter, CompletionFormatter
from trtllm_dyndraft.serve.logprobs import (
    TokenDecoder,
    format_chat_logprobs,
    format_completion_logprobs,
)
from trtllm_dyndraft.serve.messages import ChoiceDiff
from trtllm_dyndraft.serve.output_collector import MAX_TOKENS_PER_WRITE, OutputCollector
from trtllm_dyndraft.serve.protocol import StreamOptions


@pytest.fixture(scope="module")
def token_decoder():
    return TokenDecoder(create_byte_tokenizer())


def build_diff(index, text, finish_reason=None):
    tokens = list(text.encode())
    logprobs = [{token: -1.0} for token in tokens]
    return ChoiceDiff(0, index, text, tokens, logprobs, finish_reason, None, 1.5)


def take_deltas(collector):
    return asyncio.run(collector.take_deltas())


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 1), st.text(min_size=1, max_size=4), st.booleans())))
def test_a_stream_has_the_same_content_at_any_read_rate(token_decoder, steps):
    collector = OutputCollector(0, num_choices=2, is_streamed=True, num_prompt_tokens=3)
    options = StreamOptions(include_usage=True)
    formatter, stream = ChatFormatter(collector, "m", token_decoder, 0, stream_options=options), ""
    for index, text, is_read in steps:
        collector.add_diff(build_diff(index, text))
        stream += formatter.format_events(take_deltas(collector)) if is_read else ""
    collector.add_diff(build_diff(0, "", "stop"))
    collector.add_diff(build_diff(1, "", "length"))
    stream += formatter.format_events(take_deltas(collector))

    *lines, done = filter(None, stream.splitlines())
    *chunks, last = [ChatCompletionChunk.model_validate_json(line[6:]) for line in lines]
    assert done == "data: [DONE]"
    assert len(chunks) <= 2 * (1 + sum(is_read for *_, is_read in steps))
    for index, reason in enumerate(["stop", "length"]):
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        text, nulls = "".join(t for i, t, _ in steps if i == index), [None] * (len(parts) - 1)
        assert "".join(part.delta.content for part in parts) == text
        assert bytes(b for p in parts for t in p.logprobs.content for b in t.bytes) == text.encode()
        assert [part.delta.role for part in parts] == ["assistant", *nulls]
        assert [part.finish_reason for part in parts] == [*nulls, reason]
    assert last.choices == []
    assert last.usage.total_tokens == 3 + sum(len(text.encode()) for _, text, _ in steps)


@pytest.mark.parametrize(
    ("formatter_type", "schema"),
    [(CompletionFormatter, Completion), (ChatFormatter, ChatCompletion)],
)
def test_a_non_streamed_response_matches_the_openai_schema(token_decoder, formatter_type, schema):
    collector = OutputCollector(0, num_choices=2, is_streamed=False)
    collector.add_diff(build_diff(1, "b", "stop"))
    collector.add_diff(build_diff(0, "a", "length"))
    response = schema.model_validate_json(
        formatter_type(collector, 'a "name"', token_decoder, 1).format_body(take_deltas(collector))
    )
    assert response.model == 'a "name"'
    assert [(c.index, c.avg_decoded_tokens_per_iter) for c in response.choices] == [
        (0, 1.5),
        (1, 1.5),
    ]


def test_a_large_backlog_is_streamed_in_batches(token_decoder):
    collector = OutputCollector(0, num_choices=3, is_streamed=True)
    for index in range(3):
        collector.add_diff(build_diff(index, "a" * MAX_TOKENS_PER_WRITE, "length"))
    formatter = CompletionFormatter(collector, "m", token_decoder)
    batches = [formatter.format_events(take_deltas(collector)) for _ in range(3)]
    assert [batch.count('"index"') for batch in batches] == [1, 1, 1]
    assert ["[DONE]" in batch for batch in batches] == [False, False, True]


def test_text_offsets_count_characters(token_decoder):
    tokens = list("aé!".encode())
    layout, end = format_completion_logprobs(
        token_decoder, tokens, [{token: 0.0} for token in tokens], 10
    )
    assert layout["tokens"] == ["a", r"bytes:\xc3", r"bytes:\xa9", "!"]
    assert (layout["text_offset"][1], layout["text_offset"][3], end) == (11, 12, 13)


def test_top_logprobs_are_sorted_and_finite(token_decoder):
    row = {ord("c"): -math.inf, ord("b"): -2.0, ord("a"): -1.0}
    (entry,) = format_chat_logprobs(token_decoder, [ord("c")], [row], num_top=2)["content"]
    assert (entry["token"], json.dumps(entry["logprob"])) == ("c", "-9999.0")
    assert [top["token"] for top in entry["top_logprobs"]] == ["a", "b"]


def test_sentencepiece_tokens_keep_their_space_and_their_bytes():
    backend = Tokenizer(models.BPE({"▁cat": 0, "<0xE2>": 1, "<0x0A>": 2}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    token_decoder = TokenDecoder(SimpleNamespace(backend_tokenizer=backend))
    assert [token_decoder[token] for token in range(4)] == [
        (" cat", b" cat"),
        (r"bytes:\xe2", b"\xe2"),
        ("\n", b"\n"),
        ("token_id:3", b""),
    ]
