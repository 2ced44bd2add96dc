import asyncio
import contextlib
import math
import multiprocessing
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.unittest.serve.server_process import wait_until
from trtllm_dyndraft.config.sampling import SamplingParams
from trtllm_dyndraft.serve.channel import Receiver, Sender
from trtllm_dyndraft.serve.engine_client import EngineClient
from trtllm_dyndraft.serve.engine_process import EngineConnection
from trtllm_dyndraft.serve.messages import (
    AbortRequest,
    AddRequest,
    ChoiceDiff,
    EngineOutputs,
    InputMessage,
    OutputMessage,
)
from trtllm_dyndraft.serve.metrics import ServerMetrics


@contextlib.contextmanager
def open_channel(message_type):
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(Receiver(Path(directory, "socket"), message_type)) as receiver,
        contextlib.closing(Sender(Path(directory, "socket"))) as sender,
    ):
        yield sender, receiver


def test_sampling_params_keep_values_that_msgpack_lacks():
    params = SamplingParams(seed=10**30, logit_bias={1: -math.inf})
    message = [AddRequest(0, [[1, 2]], params), AbortRequest(0)]
    with open_channel(InputMessage) as (sender, receiver):
        sender.send_message(message)
        assert wait_until(receiver.receive_messages) == [message]


def test_outputs_keep_infinite_logprobs_and_numpy_stats():
    diff = ChoiceDiff(0, 1, "é", [5], [{5: -math.inf}], "stop", 5, 1.5)
    stats = {"predictedGoodput": {1: np.float32(0.5)}, "tokenBudget": np.int64(3)}
    with open_channel(OutputMessage) as (sender, receiver):
        sender.send_message(EngineOutputs(stats, [diff]))
        assert wait_until(receiver.receive_messages) == [EngineOutputs(stats, [diff])]


def test_a_stalled_front_end_never_blocks_the_engine_and_loses_no_output(mocker):
    num_messages = 5000  # Above ZeroMQ's default high-water marks and the socket's buffer.

    async def collect_tokens(sender, client):
        with client.admit_request(1, is_streamed=False) as collector:
            for token in range(1, num_messages + 1):
                reason = "length" if token == num_messages else None
                diff = ChoiceDiff(0, 0, "x" * 2000, [token], [], reason, None, 1.0)
                sender.send_message(EngineOutputs(None, [diff]))
            client.start_receiving()
            return (await asyncio.wait_for(collector.take_deltas(), 60))[0].token_ids

    control, worker_control = multiprocessing.Pipe()
    with control, worker_control, open_channel(OutputMessage) as (sender, receiver):
        connection = EngineConnection(None, mocker.Mock(), receiver, control)
        client = EngineClient(connection, ServerMetrics("m", 1), capacity=1)
        assert asyncio.run(collect_tokens(sender, client)) == list(range(1, num_messages + 1))


def test_a_socket_path_above_the_limit_is_reported(tmp_path):
    with pytest.raises(OSError, match="set a shorter"):
        Receiver(tmp_path / ("a" * 120), OutputMessage)


def test_concurrent_requests_share_one_message_and_are_aborted_on_exit(mocker):
    connection, params = mocker.Mock(), SamplingParams()
    client = EngineClient(connection, ServerMetrics("m", 1), capacity=8)

    async def submit_request(token):
        with client.admit_request(1, is_streamed=True) as collector:
            client.submit_request(collector, [[token]], params)
            await asyncio.sleep(0.01)

    async def main():
        await asyncio.gather(*map(submit_request, range(3)))
        await asyncio.sleep(0)

    asyncio.run(main())
    first, *later = [call.args[0] for call in connection.inputs.send_message.call_args_list]
    assert first == [AddRequest(i, [[i]], params) for i in range(3)]
    assert [request for batch in later for request in batch] == [AbortRequest(i) for i in range(3)]
