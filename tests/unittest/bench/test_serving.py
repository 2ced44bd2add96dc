"""`bench serve` against a scripted server, with a fake clock that the script advances."""

import asyncio
import json
import signal
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
from aiohttp import web
from typer.testing import CliRunner

from trtllm_dyndraft.bench import client, serving
from trtllm_dyndraft.bench.client_config import ClientConfig
from trtllm_dyndraft.bench.data.datasets import Dataset
from trtllm_dyndraft.bench.data.samples import Sample
from trtllm_dyndraft.bench.serving import ServingReport, measure_serving
from trtllm_dyndraft.cli.main import app


def make_text_event(text, finish=None, **extra_fields):
    return {"choices": [{"text": text, "finish_reason": finish, **extra_fields}]}


def make_delta_event(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def make_usage_event(num_tokens):
    return {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": num_tokens}}


# Each event follows a pause, in milliseconds.
SCRIPTS = {
    "fast": [
        (100, make_text_event("a")),
        (20, make_text_event("bcd")),
        (40, make_text_event("e", "length")),
        (0, make_usage_event(5)),
    ],
    "slow": [
        (300, make_text_event("a")),
        (90, make_text_event("bc", "length")),
        (0, make_usage_event(3)),
    ],
    "chat": [
        (10, make_delta_event(role="assistant", content="")),
        (90, make_delta_event(content="a")),
        (30, make_delta_event(content="b")),
        (30, make_delta_event("stop")),
        (0, make_usage_event(3)),
    ],
    "no text": [
        (50, make_text_event("")),
        (10, make_text_event("")),
        (10, make_text_event("", "length", avg_decoded_tokens_per_iter=2.0)),
        (0, make_usage_event(6)),
    ],
    "truncated": [(10, make_text_event("a"))],
    "no usage": [(10, make_text_event("a", "length"))],
    "fails late": [(10, make_text_event("a")), (10, {"error": {"message": "the engine died"}})],
    "malformed": [(10, {"choices": [7]})],
}


@pytest.fixture
def server(monkeypatch):
    state = SimpleNamespace(now=0.0, requests=[], event_processed=asyncio.Event())
    state.rejects_salt = False
    monkeypatch.setattr(client, "time", SimpleNamespace(perf_counter=lambda: state.now))
    loop, process_event = asyncio.new_event_loop(), client.StreamedResponse.process_event

    def process_and_notify(stream, event, now):
        loop.call_soon_threadsafe(state.event_processed.set)
        process_event(stream, event, now)

    monkeypatch.setattr(client.StreamedResponse, "process_event", process_and_notify)

    async def handle_completion(request):
        body = await request.json()
        state.requests.append((request.path, request.headers.get("Authorization"), body))
        name = body["messages"][0]["content"] if "messages" in body else body["prompt"]
        if state.rejects_salt and "cache_salt" in body:
            return web.json_response({"message": "extra input: cache_salt"}, status=400)
        if name == "rejected":
            state.now += 0.01
            return web.json_response({"error": {"message": "too many"}}, status=429)
        if name == "disconnect":
            state.now += 0.01
            request.transport.abort()
            return web.Response()
        response = web.StreamResponse()
        await response.prepare(request)
        for pause_ms, event in SCRIPTS[name if isinstance(name, str) else "no text"]:
            state.now += pause_ms / 1000
            line = f": ping\r\ndata: {json.dumps(event)}\r\n\r\n".encode()
            state.event_processed.clear()
            await response.write(line[:20])
            await asyncio.sleep(0.001)
            await response.write(line[20:])
            await state.event_processed.wait()
        return response

    async def list_models(_):
        return web.json_response({"data": [{"id": "scripted"}]})

    application = web.Application()
    application.add_routes(
        [web.post("/v1/{route:.*}", handle_completion), web.get("/v1/models", list_models)]
    )
    runner = web.AppRunner(application)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    state.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield state
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def run_scripts(server, tmp_path):
    def run_scripts(*names, chat=False, **flags):
        (tmp_path / "p.json").write_text(json.dumps(names))
        dataset = Dataset(dataset_path=str(tmp_path / "p.json"), chat_template=chat)
        return measure_serving(
            ClientConfig(base_url=server.url, max_concurrency=1, **flags), dataset
        )

    return run_scripts


def test_metrics_equal_the_scripts_timings(run_scripts):
    result = run_scripts("fast", "slow")
    assert (result.total_input_tokens, result.total_output_tokens) == (10, 8)
    assert result.duration_s == pytest.approx(0.55)
    assert result.output_tokens_per_s == pytest.approx(8 / 0.55)
    assert (result.ttft_ms.mean, result.ttft_ms.p99) == pytest.approx((200, 298))
    assert result.tpot_ms.mean == pytest.approx((60 / 4 + 90 / 2) / 2)
    assert (result.itl_ms.mean, result.itl_ms.median) == pytest.approx((50, 40))
    assert result.latency_ms.median == pytest.approx((160 + 390) / 2)
    assert result.goodput_requests_per_s is None


@pytest.mark.parametrize(
    ("sla", "num_within_sla"),
    [({"max_ttft_ms": 301}, 2), ({"max_ttft_ms": 299}, 1), ({"max_tpot_ms": 14}, 0)],
)
def test_goodput_counts_requests_within_the_sla_and_never_a_failed_one(
    run_scripts, sla, num_within_sla
):
    result = run_scripts("fast", "slow", "rejected", **sla)
    assert result.goodput_requests_per_s == pytest.approx(num_within_sla / 0.56)
    assert result.sla_attainment == pytest.approx(num_within_sla / 3)


def test_the_role_and_finish_chunks_of_a_chat_are_not_counted_as_tokens(run_scripts, server):
    result = run_scripts("chat", chat=True)
    assert server.requests[0][0] == "/v1/chat/completions"
    assert (result.ttft_ms.mean, result.itl_ms.p99) == pytest.approx((100, 30))
    assert result.tpot_ms.mean == pytest.approx(30)


def test_token_ids_need_no_tokenizer_on_either_side(server):
    config, dataset = (
        ClientConfig(base_url=server.url + "/v1/"),
        Dataset(num_prompts=1, input_len=4),
    )
    result = measure_serving(config, dataset, api_key="key")
    ((route, key, body),) = server.requests
    assert (route, key, len(body["prompt"])) == ("/v1/completions", "Bearer key", 4)
    assert (body["model"], body["temperature"], body["ignore_eos"]) == ("scripted", 0, True)
    assert (result.ttft_ms.mean, result.tpot_ms.mean) == pytest.approx((50, 4))
    assert result.tokens_per_iter == 2
    assert "key" not in result.model_dump_json()


def test_every_failed_request_is_counted_with_its_cause(run_scripts, tmp_path, capsys):
    result = run_scripts(
        "fast", "rejected", "rejected", "truncated", "no usage", "fails late", "malformed"
    )
    assert (result.completed, result.failed, result.total_output_tokens) == (1, 6, 5)
    assert result.errors == {
        "HTTP 429: too many": 2,
        "the stream ended without a finish_reason": 1,
        "the server sent no usage, so tokens cannot be counted": 1,
        "the engine died": 1,
        "an event is not in OpenAI's format": 1,
    }
    result.save(tmp_path / "result.json")
    ServingReport.load(tmp_path / "result.json").print_summary()
    assert "HTTP 429: too many" in capsys.readouterr().out


def test_failed_requests_do_not_replace_a_result_with_fewer_failures(run_scripts, tmp_path):
    path = tmp_path / "out.json"
    assert run_scripts("fast", "rejected", "rejected").save(path) == path
    assert run_scripts("fast", "rejected").save(path) == path
    assert run_scripts("fast").save(path) == path
    complete_text = path.read_text()
    assert run_scripts("rejected").save(path) == tmp_path / "out.partial.json"
    saved = ServingReport.load(run_scripts("fast", "rejected").save(path))
    assert saved.partial_reason == "1 of 2 requests failed"
    assert path.read_text() == complete_text


def test_a_server_that_stops_responding_gives_a_partial_result(server, monkeypatch):
    samples = [Sample(prompt, 8) for prompt in ("fast", "disconnect")]
    monkeypatch.setattr(Dataset, "draw_samples", lambda *_: samples)
    result = measure_serving(ClientConfig(base_url=server.url, max_concurrency=1), Dataset())
    assert result.completed == 1
    assert result.partial_reason.startswith("the server failed")


@pytest.fixture
def default_sigint_handler():
    """A shell starts a background job with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_prints_and_saves_the_finished_requests(
    server, tmp_path, monkeypatch, signal_number
):
    async def stream_or_interrupt(*arguments):
        if len(server.requests) == 2:
            signal.raise_signal(signal_number)
            await asyncio.Event().wait()
        return await client.stream_request(*arguments)

    monkeypatch.setattr(serving, "stream_request", stream_or_interrupt)
    (path := tmp_path / "out.json").write_text("complete")
    command = f"bench serve --base-url {server.url} --max-concurrency 1 --output-json {path}"
    result = CliRunner().invoke(app, command.split())
    assert result.exit_code != 0
    assert "This result is partial: the benchmark was interrupted" in result.stdout
    assert ServingReport.load(tmp_path / "out.partial.json").completed == 2
    assert path.read_text() == "complete"


def test_a_run_in_which_everything_fails_still_reports(run_scripts):
    result = run_scripts("rejected")
    assert (result.failed, result.output_tokens_per_s, result.ttft_ms) == (1, 0, None)


def test_only_different_prompts_of_one_run_share_a_salt(server, run_scripts):
    run_scripts("fast", "slow", "fast")
    run_scripts("fast")
    assert sorted(Counter(body["cache_salt"] for *_, body in server.requests).values()) == [1, 1, 2]


def test_a_server_that_rejects_the_salt_is_measured_without_it(server, run_scripts, caplog):
    server.rejects_salt = True
    assert run_scripts("fast", "slow").completed == 2
    assert ["cache_salt" in body for *_, body in server.requests] == [True, False, False]
    assert "rejects cache_salt" in caplog.text


def test_each_turn_follows_the_reply_to_the_previous_one(server, tmp_path):
    row = {"turns": ["chat", "second", "third"], "json_schema": {"type": "object"}}
    (path := tmp_path / "p.jsonl").write_text(json.dumps(row))
    dataset = Dataset(dataset_path=str(path), max_turns=2)
    assert measure_serving(ClientConfig(base_url=server.url), dataset).completed == 2
    first, second = (body for *_, body in server.requests)
    assert [message["content"] for message in second["messages"]] == ["chat", "ab", "second"]
    assert first["cache_salt"] == second["cache_salt"]
    assert second["response_format"]["json_schema"]["schema"] == {"type": "object"}
