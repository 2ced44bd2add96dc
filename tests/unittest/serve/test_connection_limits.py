"""Clients that stop sending or reading must not take resources from the others."""

import asyncio
import contextlib
import http.client
import json
import socket
from unittest.mock import Mock

import pytest
from starlette.requests import Request

from tests.unittest.serve.scripted_engine import HOLD, MIN_WIDE_TOKEN, RELEASE
from tests.unittest.serve.server_process import start_scripted_server, wait_until
from trtllm_dyndraft.serve.connection_monitor import ConnectionMonitor
from trtllm_dyndraft.serve.errors import ApiError
from trtllm_dyndraft.serve.settings import ServerSettings
from trtllm_dyndraft.serve.uploads import SMALL_BODY_BYTES, UploadBuffer

TIMEOUT_S = 0.4
REQUEST_LINE = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
LARGE_RESPONSE_FIELDS = {
    "prompt": [MIN_WIDE_TOKEN],
    "max_tokens": 8000,
    "n": 2,
}  # 16 MB, above socket buffers


@pytest.fixture(scope="module")
def server():
    with start_scripted_server(
        max_queue_len=0, read_timeout_s=TIMEOUT_S, write_timeout_s=TIMEOUT_S
    ) as server:
        yield server


@contextlib.contextmanager
def send_bytes(server, data):
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall(data)
        yield connection


def send_request(server, **fields):
    body = json.dumps(fields).encode()
    return send_bytes(server, REQUEST_LINE + b"Content-Length: %d\r\n\r\n" % len(body) + body)


def read_response(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


def get_status(server, **fields):
    with send_request(server, **fields) as connection:
        return read_response(connection)[0]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_never_reads_is_disconnected_and_frees_its_slots(server, stream):
    num_closed = server.log.count("unread response bytes")
    with send_request(server, **LARGE_RESPONSE_FIELDS, stream=stream) as connection:
        wait_until(lambda: server.log.count("unread response bytes") > num_closed)
        wait_until(lambda: get_status(server, prompt=[1], max_tokens=1, n=2) == 200)
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            read_response(connection)
    assert "Traceback" not in server.log


def test_an_unfinished_upload_gets_a_408(server):
    with send_bytes(server, REQUEST_LINE + b"Content-Length: 99\r\n\r\n{") as connection:
        status, body = read_response(connection)
        assert (status, connection.recv(1)) == (408, b"")
    assert "read_timeout_s=0.4" in json.loads(body)["error"]["message"]


def test_idle_connections_and_unfinished_headers_are_closed_but_waiting_requests_are_not(server):
    with (
        send_request(server, prompt=[HOLD], max_tokens=4) as waiting,
        send_request(server, prompt=[1], max_tokens=1) as reused,
        send_bytes(server, b"") as idle,
        send_bytes(server, REQUEST_LINE) as unfinished,
    ):
        assert read_response(reused)[0] == 200
        reused.sendall(REQUEST_LINE)
        assert [connection.recv(1) for connection in (idle, unfinished, reused)] == [b""] * 3
        assert get_status(server, prompt=[RELEASE], max_tokens=1) == 200
        assert read_response(waiting)[0] == 200


def make_connection(num_unsent_bytes):
    connection = Mock(cycle=Mock(response_complete=False))
    connection.transport.get_write_buffer_size.side_effect = num_unsent_bytes
    return connection


def test_a_slow_reader_restarts_the_write_timeout():
    slow, stalled = make_connection([9, 8, 7]), make_connection([9, 9, 9])
    monitor = ConnectionMonitor([slow, stalled], ServerSettings("m"))
    for now_s in (0, 20, 40):
        assert not stalled.transport.abort.called
        monitor.abort_stalled_connections(now_s)
    assert (slow.transport.abort.called, stalled.transport.abort.called) == (False, True)


def test_unread_responses_above_the_limit_are_closed_before_the_timeout():
    connections = [make_connection(sizes) for sizes in ([5, 4], [5, 5], [5, 5], [5, 5])]
    monitor = ConnectionMonitor(connections, ServerSettings("m", max_buffered_bytes=10))
    monitor.abort_stalled_connections(0)
    monitor.abort_stalled_connections(1)
    assert [c.transport.abort.called for c in connections] == [False, True, True, False]


async def upload_body(uploads, upload, num_bytes, is_complete):
    """Return 200 or the error's status."""
    messages = asyncio.Queue()
    messages.put_nowait(
        {"type": "http.request", "body": bytes(num_bytes), "more_body": not is_complete}
    )
    try:
        await uploads.read_body(upload, Request({"type": "http", "headers": []}, messages.get))
    except ApiError as error:
        return error.status
    return 200


def test_buffered_bodies_stay_within_the_limit_and_block_no_small_request():
    size = 2 * SMALL_BODY_BYTES
    uploads = UploadBuffer(ServerSettings("m", max_body_bytes=size, max_buffered_bytes=2 * size))

    async def run_uploads(stack):
        def start_upload(num_bytes, is_complete):
            upload = stack.enter_context(uploads.open_upload())
            return asyncio.create_task(upload_body(uploads, upload, num_bytes, is_complete))

        unfinished = [start_upload(size, False) for _ in range(5)]
        assert await asyncio.gather(*unfinished[:3]) == [429] * 3
        assert not any(task.done() for task in unfinished[3:])
        assert [await start_upload(size, True) for _ in range(3)] == [200, 200, 429]
        assert await asyncio.gather(*unfinished[3:]) == [429] * 2
        assert await start_upload(SMALL_BODY_BYTES, True) == 200
        stack.close()
        assert await start_upload(size, True) == 200

    with contextlib.ExitStack() as stack:
        asyncio.run(run_uploads(stack))


def test_a_body_that_arrives_a_byte_at_a_time_times_out():
    async def receive_byte():
        await asyncio.sleep(0.005)
        return {"type": "http.request", "body": b" ", "more_body": True}

    uploads = UploadBuffer(ServerSettings("m", read_timeout_s=0.05, max_body_bytes=500))
    request = Request({"type": "http", "headers": []}, receive_byte)
    with uploads.open_upload() as upload, pytest.raises(ApiError, match="timed out"):
        asyncio.run(uploads.read_body(upload, request))
