"""A bad guide raises `RequestError`, and cannot crash the process or read outside itself."""

import socket
import threading

import pytest
from llguidance import LLTokenizer, TokenizerWrapper
from pydantic import ValidationError

from tests.byte_model import EOS, VOCAB_SIZE, create_byte_tokenizer
from tests.guided_cases import Record
from trtllm_dyndraft import GuidedDecodingParams, RequestError, SamplingParams
from trtllm_dyndraft.sampling import grammar_compiler
from trtllm_dyndraft.sampling.grammar_compiler import MAX_GUIDE_LENGTH, GrammarCompiler


def create_matcher(**guide):
    compiler = GrammarCompiler(create_byte_tokenizer(), VOCAB_SIZE, frozenset({EOS}))
    return compiler.create_matcher(GuidedDecodingParams(**guide), frozenset({EOS}), 0)


def test_params_take_one_guide_and_convert_pydantic_models():
    record = Record(name="", category="bird", scores=[])
    for value in (Record, record):
        params = SamplingParams(guided_decoding={"json": value})
        assert params.guided_decoding.json == Record.model_json_schema()
        assert SamplingParams(**params.model_dump()) == params
    assert GuidedDecodingParams(json={}).guide_names == ["json"]
    with pytest.raises(ValidationError, match="regex and json_object are set"):
        GuidedDecodingParams(regex="a", json_object=True)
    with pytest.raises(ValidationError, match="choice"):
        GuidedDecodingParams(choice=["a"])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("json", "{not json", "key must be a string"),
        ("json", {"type": "text"}, "text"),
        ("json", {"const": {1, 2}}, "serializable"),
        ("json", {"type": "integer", "minimum": 2, "maximum": 1}, "nsatisfiable"),
        ("json", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json", "[" * 1000, "recursion limit"),
        ("regex", "(a", "unclosed group"),
        ("regex", "\ud800", "surrogate"),
        ("regex", "a" * (MAX_GUIDE_LENGTH + 1), f"the limit is {MAX_GUIDE_LENGTH}"),
        ("grammar", "start: missing", "missing"),
        ("grammar", "start: <[999]>", "999"),
        ("grammar", 'start: text "!"\ntext[stop="x"]: /.*/', "rollback"),
        ("structural_tag", "{}", "not supported by the embedded engine"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_guide_is_a_request_error(name, value, message):
    with pytest.raises(RequestError, match=f"^guided_decoding.{name}: .*{message}") as error:
        create_matcher(**{name: value})
    assert error.value.param == "guided_decoding"
    assert len(str(error.value)) < 400


def test_a_schema_cannot_read_a_file_or_fetch_a_url(tmp_path):
    path = tmp_path / "schema.json"
    path.write_text('{"type": "integer"}')
    with socket.create_server(("127.0.0.1", 0)) as server:
        for uri in (path.as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"):
            with pytest.raises(RequestError, match=r"schema\.json"):
                create_matcher(json={"$ref": uri})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_deeply_nested_rules_do_not_overflow_the_stack(monkeypatch):
    monkeypatch.setattr(grammar_compiler, "COMPILE_TIMEOUT_S", 600)
    rules = "".join(f'r{index}: "a" r{index + 1}\n' for index in range(12000))
    matcher = create_matcher(grammar=f'start: /[bc]/ /[bc]/ r0\n{rules}r12000: "b"')
    matcher.accept_tokens(0, list(b"bcab"))
    assert matcher.position == 3


def test_slow_compilation_times_out(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(grammar_compiler, "COMPILE_TIMEOUT_S", 0.01)
    monkeypatch.setattr(grammar_compiler, "_compile_matcher", lambda *_: release.wait())
    with pytest.raises(RequestError, match="did not compile within"):
        create_matcher(regex="a")
    release.set()


def test_a_timed_out_compilation_counts_against_the_thread_limit_until_it_ends(monkeypatch):
    release, semaphore = threading.Event(), threading.BoundedSemaphore(1)
    monkeypatch.setattr(grammar_compiler, "_compile_semaphore", semaphore)
    monkeypatch.setattr(grammar_compiler, "COMPILE_TIMEOUT_S", 0.01)
    monkeypatch.setattr(grammar_compiler, "_compile_matcher", lambda *_: release.wait())
    for message in ("did not compile within", "compilation threads are in use"):
        with pytest.raises(RequestError, match=message):
            create_matcher(regex="a")
    release.set()
    assert semaphore.acquire(timeout=60)


class LongTokenTokenizer:
    """The parser's work for one mask grows with the length of the longest token."""

    tokens = (*(bytes([byte]) for byte in range(256)), b"a" * 128, b"\xff</s>")
    bos_token_id, eos_token_id, special_token_ids = None, EOS, (EOS,)

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


def test_an_ambiguous_grammar_exceeds_the_parser_item_limit():
    tokenizer = LLTokenizer(TokenizerWrapper(LongTokenTokenizer()))
    grammar = 'root ::= item+\nitem ::= [^"] | item item'
    with pytest.raises(ValueError, match=r"Too many items \(limit 10000"):
        grammar_compiler._compile_with_timeout(tokenizer, "grammar", grammar)
