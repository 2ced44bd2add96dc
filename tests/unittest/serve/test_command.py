"""The arguments that `serve` passes to each engine's server."""

import sys
from types import SimpleNamespace

import pytest

from trtllm_dyndraft.cli.main import main
from trtllm_dyndraft.serve.settings import ServerSettings


@pytest.fixture
def serve(mocker, monkeypatch, tmp_path):
    """Return a function that runs the command with both servers mocked."""
    mocker.patch("trtllm_dyndraft.cli.serve.configure_logging")
    mocker.patch("trtllm_dyndraft.llmapi.llm.get_supported_version", return_value=None)
    monkeypatch.delenv("TRTLLM_DYNDRAFT_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)
    servers = SimpleNamespace(
        embedded=mocker.patch("trtllm_dyndraft.serve.server.run_server"),
        trtllm=mocker.patch("trtllm_dyndraft.trtllm.serve.run_trtllm_serve"),
    )

    def run_command(arguments, yaml=""):
        (tmp_path / "c.yaml").write_text(yaml)
        monkeypatch.setattr(sys, "argv", ["trtllm-dyndraft", "serve", *arguments.split()])
        with pytest.raises(SystemExit) as caught:
            main()
        return SimpleNamespace(error=caught.value.code, **vars(servers))

    return run_command


def test_the_embedded_server_gets_safe_defaults_and_flags_over_the_file(serve):
    result = serve("org/m --config c.yaml --max_seq_len 9", "max_seq_len: 5\nmax_batch_size: 2")
    build_llm, settings = result.embedded.call_args.args
    expected = {"model": "org/m", "engine": "embedded", "max_seq_len": 9, "max_batch_size": 2}
    assert build_llm.keywords == expected
    assert (settings.host, settings.port, settings.api_key) == ("127.0.0.1", 8000, None)
    assert settings.served_model_name == "org/m"


def test_server_flags_take_either_spelling_and_the_key_may_come_from_the_environment(
    serve, monkeypatch, tmp_path
):
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf{{ 1 }}\r\n")
    monkeypatch.setenv("TRTLLM_DYNDRAFT_API_KEY", "sesame")
    arguments = "--port 1 m --served_model_name n --max-queue-len 0 --chat_template t.jinja"
    settings = serve(arguments).embedded.call_args.args[1]
    assert (settings.port, settings.served_model_name, settings.max_queue_len) == (1, "n", 0)
    assert (settings.api_key, settings.chat_template) == ("sesame", "{{ 1 }}\n")


@pytest.mark.parametrize("key", ["", " ", "\n"])
@pytest.mark.parametrize("engine", ["embedded", "trtllm"])
def test_a_blank_key_in_the_environment_is_an_error(serve, monkeypatch, key, engine):
    monkeypatch.setenv("TRTLLM_DYNDRAFT_API_KEY", key)
    result = serve(f"m --engine {engine}")
    assert "$TRTLLM_DYNDRAFT_API_KEY: --api_key is empty" in result.error
    assert not (result.embedded.called or result.trtllm.called)


@pytest.mark.parametrize("key", ["", "\t"])
def test_a_blank_key_in_the_settings_is_an_error(key):
    with pytest.raises(ValueError, match="api_key is empty"):
        ServerSettings("m", api_key=key)


def test_trtllm_serve_gets_every_flag_that_was_typed_and_no_other(serve):
    arguments = "m --engine trtllm --config c.yaml --tool_parser qwen3 --port 9 --grpc --x-y=1"
    result = serve(arguments, "engine: embedded\nmoe_config: {backend: TRTLLM}")
    model, llm_args, flags = result.trtllm.call_args.args
    assert (model, llm_args) == ("m", {"moe_config": {"backend": "TRTLLM"}})
    assert flags == ["--port", "9", "--tool_parser", "qwen3", "--grpc", "--x-y=1"]
    result.embedded.assert_not_called()


@pytest.mark.parametrize(
    ("arguments", "yaml", "message"),
    [
        ("m --config c.yaml", "max_batchsize: 4", "did you mean 'max_batch_size'"),
        ("m --config c.yaml", "kv_cache_config: {dtype: fp8}", "kv_cache_config.dtype='fp8'"),
        ("m --tp_size 2", "", "tensor_parallel_size=2 is not supported"),
        ("m --device gpu", "", "device: use cpu, cuda or cuda:N, not 'gpu'"),
        ("m --max_batch_size many", "", "max_batch_size: "),
        ("--max_batch_size 4 m", "", "put MODEL before --max_batch_size"),
        ("m --api_key=", "", "--api_key is empty"),
        ("m --write_timeout_s 0", "", "--write_timeout_s must be greater than 0"),
        ("m --tool_parser glm4", "", "--tool_parser must be one of auto, qwen3, mistral, llama3"),
        ("m --config c.yaml", "reasoning_parser: x", "--reasoning_parser must be one of"),
        ("m --log_level loud", "", "--log_level must be one of"),
        ("m --chat_template gone.jinja", "", "gone.jinja"),
        ("m --engine trtllm --api_key k", "", "trtllm-serve has no --api_key"),
    ],
)
def test_an_invalid_argument_is_reported_before_anything_loads(serve, arguments, yaml, message):
    result = serve(arguments, yaml)
    assert message in result.error
    assert not (result.embedded.called or result.trtllm.called)
