"""A request's text does not depend on how many tokens arrive at once."""

import functools
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.byte_model import BOS, EOS, create_byte_tokenizer
from trtllm_dyndraft import RequestOutput, SamplingParams
from trtllm_dyndraft.engine import detokenizer as detokenizer_module
from trtllm_dyndraft.engine.detokenizer import Detokenizer, find_skipped_ids
from trtllm_dyndraft.engine.request import Request

get_backend_tokenizer = functools.cache(lambda: create_byte_tokenizer().backend_tokenizer)
texts = functools.partial(st.text, "ab é日🙂")
UNASSIGNED_ID = 299


def create_request(max_tokens, prompt=b"Hi", tokenizer=None, **settings):
    tokenizer, params = (
        tokenizer or get_backend_tokenizer(),
        SamplingParams(max_tokens=max_tokens, **settings),
    )
    ends = frozenset({EOS, *(params.stop_token_ids or ())})
    skipped_ids = find_skipped_ids(tokenizer, UNASSIGNED_ID + 1, params.skip_special_tokens)
    detokenizer = Detokenizer(tokenizer, params, list(prompt), skipped_ids)
    request = Request(
        params, list(prompt), len(prompt), len(prompt) + max_tokens, 0, 0, ends, detokenizer
    )
    return request, RequestOutput(1, None, list(prompt), params)


def stream_tokens(tokens, tokens_per_step, **settings):
    request, result = create_request(len(tokens), **settings)
    partial_texts = []
    for start in range(0, len(tokens), tokens_per_step):
        request.append_tokens(list(tokens[start : start + tokens_per_step]), [])
        result.update(request)
        partial_texts.append(result.outputs[0].text)
        if request.finish_reason:
            break
    return request, partial_texts


@given(texts(min_size=1), st.lists(texts(min_size=1, max_size=3), max_size=3), st.integers(1, 6))
def test_text_ends_before_the_first_stop_string_and_never_shrinks(text, stops, step):
    request, partial_texts = stream_tokens(text.encode(), step, stop=stops)
    ends = sorted((text.index(stop) + len(stop), stop) for stop in stops if stop in text)
    expected = text[: ends[0][0] - len(ends[0][1])] if ends else text
    assert partial_texts[-1] == expected
    assert all(expected.startswith(partial) for partial in partial_texts)
    assert request.finish_reason == ("stop" if ends else "length")


@given(st.binary(min_size=1, max_size=12), st.integers(1, 4))
def test_invalid_bytes_read_as_a_whole_decode_would(data, step):
    assert stream_tokens(data, step)[1][-1] == data.decode(errors="replace")


def test_a_prompt_that_ends_in_half_a_character_stays_out_of_the_text():
    assert stream_tokens(b"abc", 1, prompt="x日".encode()[:-1])[1][-1] == "abc"


def test_tokens_after_a_stop_in_mid_draft_are_dropped():
    request, partial_texts = stream_tokens([*b"ab", EOS, *b"cd"], 5)
    assert (request.token_ids[2:], partial_texts, request.finish_reason) == (
        [*b"ab", EOS],
        ["ab"],
        "stop",
    )
    request, partial_texts = stream_tokens(b"ab.cd", 5, stop_token_ids=[ord(".")])
    assert (request.token_ids[2:], partial_texts, request.stop_reason) == (
        [*b"ab"],
        ["ab"],
        ord("."),
    )
    request, partial_texts = stream_tokens(b"ab.cd", 5, stop="b.", include_stop_str_in_output=True)
    assert (request.token_ids[2:], partial_texts, request.stop_reason) == ([*b"ab."], ["ab."], "b.")


def test_a_stop_string_waits_for_min_tokens():
    assert stream_tokens(b"a.bcd.e", 2, stop=".", min_tokens=3)[1][-1] == "a.bcd"


def test_overlapping_stop_strings_match_as_a_search_of_the_whole_text_does():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("ab", [3, 1], k=40))
        stops = ["".join(rng.choices("ab", [3, 1], k=rng.randint(1, 9))) for _ in range(2)]
        min_tokens = rng.randint(1, 20)
        matches = [
            (end, stop)
            for end in range(min_tokens, len(text) + 1)
            for stop in sorted(stops)
            if text[:end].endswith(stop)
        ]
        expected = text[: matches[0][0]].removesuffix(matches[0][1]) if matches else text
        assert stream_tokens(text.encode(), 3, stop=stops, min_tokens=min_tokens)[1][-1] == expected


def create_multibyte_tokenizer(pieces):
    characters = bytes_to_unicode()
    vocab = {"".join(characters[byte] for byte in piece): i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def test_long_runs_without_a_character_boundary_decode_as_a_whole():
    pieces = [b"a", b"\xe6", b"\x97\xa5\xe6", b"\x97", b"\xa5", b"\xf0\x9f", b"\x99\x82\xf0\x9f"]
    tokenizer, rng = create_multibyte_tokenizer(pieces), random.Random(0)
    for _ in range(200):
        runs = [[rng.randrange(len(pieces))] * rng.choice([1, 1, 2, 13, 15, 40]) for _ in range(8)]
        tokens = [token for run in runs for token in run]
        expected = b"".join(pieces[token] for token in tokens).decode(errors="replace")
        partial_texts = stream_tokens(tokens, 3, prompt=[0], tokenizer=tokenizer)[1]
        assert partial_texts[-1] == expected
        assert all(expected.startswith(partial) for partial in partial_texts)


@pytest.mark.parametrize("skipped_id", [BOS, UNASSIGNED_ID])
def test_skipped_tokens_inside_a_character_leave_it_whole(skipped_id):
    first, *rest = "日".encode()
    assert stream_tokens([first, *[skipped_id] * 50, *rest], 1)[1][-1] == "日"


@pytest.mark.parametrize("pattern", [[BOS], [UNASSIGNED_ID], [0x80], [0xE6], "\ufffd".encode()])
def test_tokens_that_complete_no_text_are_decoded_a_bounded_number_of_times(pattern, monkeypatch):
    decoded_counts, create_stream = [], detokenizer_module.DecodeStream

    class CountingStream:
        def __init__(self, ids, skip_special_tokens):
            self.stream, self.pending_count = create_stream(ids, skip_special_tokens), len(ids)

        def step(self, tokenizer, token):
            decoded_counts.append(self.pending_count + 1)
            piece = self.stream.step(tokenizer, token)
            self.pending_count = 0 if piece else self.pending_count + 1
            return piece

    monkeypatch.setattr(detokenizer_module, "DecodeStream", CountingStream)
    tokens = list(pattern) * 1000
    assert stream_tokens(tokens, 100)[1][-1] == get_backend_tokenizer().decode(tokens)
    assert sum(decoded_counts) <= 20 * len(tokens)


@pytest.mark.parametrize("stop", [None, "a" * 30_000 + "b"], ids=["no stop", "long stop"])
def test_a_streamed_step_does_not_copy_the_earlier_output(stop):
    request, result = create_request(30_000, stop=stop)
    result.streaming = True
    updates = iter(result)

    def measure_step(tokens):
        tracemalloc.reset_peak()
        initial_bytes = tracemalloc.get_traced_memory()[0]
        request.append_tokens(tokens, [])
        result.update(request)
        return next(updates), tracemalloc.get_traced_memory()[1] - initial_bytes

    first, _ = measure_step([ord("a")] * 20_000)
    tracemalloc.start()
    try:
        peaks = [measure_step([ord("a")])[1] for _ in range(5)]
    finally:
        tracemalloc.stop()
    assert min(peaks) < 10_000
    assert (len(first.outputs[0].token_ids), first.outputs[0].length) == (20_000, 20_000)
    assert first.outputs[0].text == ("" if stop else "a" * 20_000)
