"""Runs a server on a free loopback port, for tests."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[3]
TIMEOUT_S = 120


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.02)
    return result


@dataclass
class ServerProcess:
    process: subprocess.Popen
    log_path: Path
    url: str
    client: openai.OpenAI

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    @property
    def engine_process(self):
        children = psutil.Process(self.process.pid).children()
        (engine,) = [child for child in children if "--multiprocessing-fork" in child.cmdline()]
        return engine

    def get_text(self, path):
        return self.client.get(self.url + path, cast_to=str)

    def get_iteration_stats(self):
        return json.loads(self.get_text("/metrics"))

    def get_metric(self, name, **labels):
        """Return the sum of the series that have these labels."""
        families = text_string_to_metric_families(self.get_text("/prometheus/metrics"))
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


@contextlib.contextmanager
def start_server(*python_args, api_key="unused"):
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        command, log_path = [sys.executable, *map(str, python_args)], Path(log.name)
        process = subprocess.Popen(
            command, stdout=log, stderr=log, cwd=ROOT, start_new_session=True
        )

        def find_url():
            assert process.poll() is None, log_path.read_text()
            return re.search(r"Serving .* at (\S+)\n", log_path.read_text())

        try:
            url = wait_until(find_url)[1]
            options = {"api_key": api_key, "max_retries": 0, "timeout": TIMEOUT_S}
            with openai.OpenAI(base_url=f"{url}/v1", **options) as client:
                yield ServerProcess(process, log_path, url, client)
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def start_scripted_server(**settings):
    module = "tests.unittest.serve.scripted_engine"
    return start_server(
        "-m", module, json.dumps(settings), api_key=settings.get("api_key", "unused")
    )


def start_model_server(model, *flags):
    return start_server("-m", "trtllm_dyndraft", "serve", model, "--port", 0, *flags)
