"""The front end and the engine process, with a scripted engine."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import stat

import openai
import psutil
import pytest

from tests.unittest.serve.scripted_engine import CRASH, FAIL, HOLD, MIN_WIDE_TOKEN, REJECT, RELEASE
from tests.unittest.serve.server_process import ROOT, start_scripted_server, wait_until
from trtllm_dyndraft import __version__
from trtllm_dyndraft.serve.server import bind_socket

KEY = "sesame"
FULL_BATCH = json.dumps({"prompt": [1], "max_tokens": 1, "n": 4})

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai, of /v1/completions


@pytest.fixture(scope="module")
def server():
    """Holds four choices: two in the batch and two in the queue."""
    with start_scripted_server(
        api_key=KEY, max_queue_len=2, max_choices=4, max_body_bytes=1000
    ) as server:
        yield server


def create_completion(server, prompt, max_tokens=6, **fields):
    return server.client.completions.create(
        model="any", prompt=prompt, max_tokens=max_tokens, **fields
    )


def start_held_stream(server, **fields):
    return create_completion(server, [HOLD], stream=True, **fields)


def get_tokens(stream):
    return [token for chunk in stream for choice in chunk.choices for token in choice.token_ids]


def count_running(server):
    """Run one step, and return the engine's count of running requests."""
    server.get_text("/health_generate")
    return server.get_metric("trtllm_num_requests_running")


@contextlib.contextmanager
def send_request(server, method, path, body=None, key=KEY, **headers):
    """Send a request without reading its response."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, 60)) as connection:
        connection.request(method, path, body, {"Authorization": f"Bearer {key}", **headers})
        yield connection


def fetch_json(server, *request, **options):
    with send_request(server, *request, **options) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read() or "null")


def test_it_listens_on_loopback_and_describes_itself(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert [model.id for model in server.client.models.list()] == ["scripted"]
    assert server.client.models.retrieve("scripted").max_model_len == 2**24
    assert json.loads(server.get_text("/version")) == {"version": __version__}


def test_choices_are_numbered_prompt_by_prompt(server):
    response = create_completion(server, [[1], [2, 3]], max_tokens=3, n=2)
    assert [choice.token_ids for choice in response.choices] == [[1, 1, 1]] * 2 + [[2, 3, 2]] * 2
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (3, 12)


def test_each_choice_has_its_own_tokens_per_iteration(server):
    choices = create_completion(server, [1], n=3).choices
    assert [choice.avg_decoded_tokens_per_iter for choice in choices] == [2, 3, 4]


@pytest.mark.parametrize("options", [{"include_obfuscation": False}, {}])
def test_a_usage_chunk_is_sent_only_on_request(server, options):
    chunks = list(create_completion(server, [1], stream=True, stream_options=options))
    assert all(chunk.choices and chunk.usage is None for chunk in chunks)


def test_without_a_tokenizer_a_stream_carries_token_ids_and_usage(server):
    chunks = list(create_completion(server, [1, 2, 3], stream=True))
    assert get_tokens(chunks) == [1, 2, 3, 1, 2, 3]
    assert chunks[-1].usage.total_tokens == 9
    last = list(
        create_completion(server, [1], stream=True, stream_options={"include_usage": True})
    )[-1]
    assert (last.choices, last.usage.completion_tokens) == ([], 6)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "fields", "param"),
    [
        ([[HOLD], [REJECT]], {}, "prompt"),
        ("text needs a tokenizer", {}, "prompt"),
        ([1], {"n": 5}, "n"),
        ([[1]] * 5, {}, "prompt"),
    ],
)
def test_a_rejected_request_gets_a_400_and_leaves_nothing_running(
    server, stream, prompt, fields, param
):
    with pytest.raises(openai.BadRequestError) as caught:
        create_completion(server, prompt, stream=stream, extra_body=fields)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)
    wait_until(lambda: count_running(server) == 0)


def test_a_request_that_fails_midway_does_not_affect_others(server):
    other_stream = start_held_stream(server)
    with pytest.raises(openai.InternalServerError, match="NaN"):
        create_completion(server, [FAIL])
    with pytest.raises(openai.APIError, match="NaN"):
        list(create_completion(server, [FAIL], stream=True))
    create_completion(server, [RELEASE])
    assert get_tokens(other_stream) == [HOLD] * 6


@pytest.mark.parametrize("path", ["/v1/models", "/metrics", "/health_generate", "/nowhere"])
@pytest.mark.parametrize("key", ["", "wrong", "sésame"])
def test_all_but_health_needs_the_key(server, path, key):
    status, body = fetch_json(server, "GET", path, key=key)
    assert (status, body["error"]["type"]) == (401, "authentication_error")
    assert fetch_json(server, "GET", "/health", key=key) == (200, None)


@pytest.mark.parametrize(("path", "status"), [("/v1/embeddings", 404), ("/v1/completions", 405)])
def test_an_unknown_route_gets_an_openai_error(server, path, status):
    actual, body = fetch_json(server, "GET", path)
    assert actual == body["error"]["code"] == status
    assert path in body["error"]["message"]


def test_a_large_body_gets_a_413_whether_or_not_it_declares_its_length(server):
    unsent = fetch_json(server, "POST", "/v1/completions", **{"Content-Length": str(10**9)})
    chunked = fetch_json(server, "POST", "/v1/completions", iter([b" " * 600] * 2))
    assert unsent == chunked
    assert unsent[0] == 413
    largest_body = b'{"prompt": [1], "max_tokens": 1}'.ljust(1000)
    assert fetch_json(server, "POST", "/v1/completions", largest_body)[0] == 200


def test_a_full_queue_gets_a_429_until_capacity_is_free(server):
    waiting = create_completion(server, [[HOLD]] * 3, stream=True)
    with pytest.raises(openai.RateLimitError) as caught:
        create_completion(server, [1], n=2)
    assert caught.value.response.headers["retry-after"] == "1"
    with start_held_stream(server):
        assert fetch_json(server, "GET", "/health_generate") == (200, None)
    wait_until(lambda: count_running(server) == 3)
    create_completion(server, [RELEASE])
    assert len(get_tokens(waiting)) == 18
    assert len(create_completion(server, [1], n=4).choices) == 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_the_request(server, stream):
    body = json.dumps({"prompt": [[HOLD], [HOLD]], "max_tokens": 6, "stream": stream})
    with send_request(server, "POST", "/v1/completions", body):
        wait_until(lambda: count_running(server) == 2)
    wait_until(lambda: server.get_metric("trtllm_kv_cache_utilization") == 0)
    wait_until(lambda: count_running(server) == 0)


def test_compiling_a_grammar_blocks_no_other_request_and_can_be_aborted(server):
    fields = {"prompt": [HOLD], "max_tokens": 6, "response_format": {"type": "json_object"}}
    num_iterations = server.get_metric("trtllm_dyndraft_steps_total")
    with send_request(server, "POST", "/v1/completions", json.dumps(fields)):
        wait_until(lambda: "compiling" in server.log)
        assert create_completion(server, [7], max_tokens=1).choices[0].token_ids == [7]
        assert server.get_metric("trtllm_dyndraft_steps_total") == num_iterations + 1
    wait_until(lambda: fetch_json(server, "POST", "/v1/completions", FULL_BATCH)[0] == 200)
    create_completion(server, [RELEASE])
    wait_until(lambda: count_running(server) == 0)


@pytest.mark.parametrize("path", ["/v1/models", "/nowhere"])
@pytest.mark.parametrize("request_id", ["trace-1:a", "", "=1+1", "<b>", "a b", "a" * 129])
def test_a_response_has_the_request_id_if_that_is_valid_and_else_a_new_one(
    server, path, request_id
):
    with send_request(server, "GET", path, **{"X-Request-Id": request_id}) as connection:
        actual = connection.getresponse().headers["x-request-id"]
    assert re.fullmatch(request_id if request_id == "trace-1:a" else "[0-9a-f]{32}", actual)


def test_a_stalled_client_blocks_no_other_and_loses_no_token(server):
    num_tokens, prompt = 12_000, [MIN_WIDE_TOKEN, MIN_WIDE_TOKEN + 1]  # 12 MB, above socket buffers
    body = json.dumps({"prompt": prompt, "max_tokens": num_tokens, "stream": True})
    with send_request(server, "POST", "/v1/completions", body) as stalled:
        response = stalled.getresponse()
        wait_until(lambda: count_running(server) == 0)
        assert create_completion(server, [7], max_tokens=1).choices[0].token_ids == [7]
        chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    assert [t for c in chunks for t in c["choices"][0]["token_ids"]] == prompt * (num_tokens // 2)
    assert len(chunks) < num_tokens // 2


def test_metrics_count_what_the_engine_reported(server):
    expected = [
        ("trtllm_spec_decode_num_draft_tokens_total", {}, 9),
        ("trtllm_spec_decode_num_accepted_tokens_total", {}, 3),
        ("trtllm_spec_decode_drafted_tokens_total", {"token_position": "2"}, 3),
        ("trtllm_spec_decode_accepted_tokens_total", {"token_position": "0"}, 3),
        ("trtllm_spec_decode_accepted_tokens_total", {"token_position": "1"}, 0),
        ("trtllm_dyndraft_steps_total", {"draft_len": "3"}, 3),
        ("trtllm_dyndraft_cuda_graph_steps_total", {}, 3),
        ("trtllm_prompt_tokens_total", {"model_name": "scripted"}, 2),
        ("trtllm_generation_tokens_total", {}, 6),
        ("trtllm_request_success_total", {"finished_reason": "length"}, 1),
        ("trtllm_time_to_first_token_seconds_count", {}, 1),
        ("trtllm_time_per_output_token_seconds_count", {}, 1),
    ]
    server.get_iteration_stats()
    before = [server.get_metric(name, **labels) for name, labels, _ in expected]
    create_completion(server, [1, 2])
    for (name, labels, increment), start in zip(expected, before, strict=True):
        assert server.get_metric(name, **labels) == start + increment, name
    assert server.get_metric("trtllm_dyndraft_draft_len") == 3
    assert [entry["runtimeDraftLen"] for entry in server.get_iteration_stats()] == [3, 3, 3]
    assert server.get_iteration_stats() == []


@pytest.mark.parametrize("path", ["examples/grafana_dashboard.json", "docs/serving.md"])
def test_the_dashboard_and_the_manual_name_only_metrics_that_exist(server, path):
    create_completion(server, [1])
    exported = server.get_text("/prometheus/metrics")
    names = set(re.findall(r"\btrtllm_\w+_\w+", (ROOT / path).read_text()))
    assert len(names) > 10
    assert {name for name in names if not re.search(rf"\b{name}\b", exported)} == set()


def test_the_log_holds_no_prompt_no_key_and_no_traceback(server):
    create_completion(server, [424242])
    with pytest.raises(openai.BadRequestError):
        create_completion(server, "my secret")
    assert "POST /v1/completions" in server.log
    assert not re.search(f"424242|my secret|{KEY}|Traceback", server.log)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(OSError, match=f"cannot listen on 127.0.0.1:{port}"):
            bind_socket("127.0.0.1", port)


def assert_clean_exit(server, engine):
    assert server.process.wait(60) == 0
    assert "engine shut down" in server.log
    assert "Traceback" not in server.log
    assert not engine.is_running()


def test_sigterm_to_the_process_group_drains_requests_and_stops_both_processes():
    with start_scripted_server(engine={"step_s": 0.01}) as server:
        engine = server.engine_process
        stream = create_completion(server, [1], max_tokens=200, stream=True)
        os.killpg(server.process.pid, signal.SIGTERM)
        assert get_tokens(stream) == [1] * 200
        assert_clean_exit(server, engine)


def test_sigint_drains_too_and_a_request_beyond_the_drain_timeout_gets_an_error():
    with start_scripted_server(drain_timeout_s=0.1) as server:
        engine, stream = server.engine_process, start_held_stream(server)
        os.killpg(server.process.pid, signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert_clean_exit(server, engine)


@pytest.mark.parametrize("cause", ["exception", "kill"])
def test_when_the_engine_dies_requests_get_errors_and_health_fails(cause):
    with start_scripted_server() as server:
        stream = start_held_stream(server)
        if cause == "kill":
            server.engine_process.kill()
        with pytest.raises(openai.InternalServerError, match="engine has stopped"):
            create_completion(server, [CRASH])
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)
        assert fetch_json(server, "GET", "/health")[0] == 503
        assert fetch_json(server, "GET", "/health_generate")[0] == 503
        assert ("simulated device failure" in server.log) == (cause == "exception")
        server.process.terminate()
        assert server.process.wait(60) == 1


def test_the_engine_and_its_private_sockets_do_not_outlive_a_killed_front_end(
    tmp_path_factory, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(temporary_directory := tmp_path_factory.mktemp("t")))
    with start_scripted_server() as server:
        engine = server.engine_process
        (socket_directory,) = temporary_directory.iterdir()
        assert stat.S_IMODE(socket_directory.stat().st_mode) == 0o700
        assert [path.is_socket() for path in socket_directory.iterdir()] == [True, True]
        server.process.kill()
        wait_until(lambda: "engine shut down" in server.log)
        with contextlib.suppress(psutil.NoSuchProcess):
            wait_until(lambda: engine.status() == psutil.STATUS_ZOMBIE)
        assert not socket_directory.exists()
