"""One rank's process."""

import os
from multiprocessing.connection import Client

from tests.integration.trtllm.simulation.gpu import GPU
from tests.integration.trtllm.simulation.ranks import WORLD


def worker_main(address, llm_args):
    os.environ.update(llm_args.env_overrides or {})
    connection = Client(address) if WORLD.rank == 0 else None
    try:
        from tensorrt_llm._torch.distributed import Distributed
        from tensorrt_llm._torch.pyexecutor.py_executor_creator import create_py_executor

        executor = create_py_executor(llm_args, Distributed(llm_args))
    except Exception as error:
        if connection:
            connection.send(error)
        raise
    if connection:
        connection.send(None)

    def fetch(is_idle):
        items = []

        def count_items():
            while connection.poll():
                items.append(connection.recv())
            return len(items)

        if is_idle and connection.poll(None) and count_items() and None not in items:
            GPU.wait_for_wave(count_items)
        count_items()
        return None if None in items else items

    executor.event_loop(fetch, connection and connection.send)
    executor.shutdown()
