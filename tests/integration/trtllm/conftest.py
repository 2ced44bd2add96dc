"""The scenarios run on the TensorRT-LLM Python in `TRTLLM_SOURCE`, or else on the fake."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import pytest

from tests.integration.trtllm.simulation import fork_server

pytest.register_assert_rewrite("tests.integration.trtllm.harness")

from tests.integration.trtllm.harness import ROOT, UPSTREAM_SOURCE, Host  # noqa: E402

PRELOADED_MODULES = [
    "trtllm_dyndraft.cli.main",
    "trtllm_dyndraft.llmapi.llm",
    "trtllm_dyndraft.trtllm.backend",
    "tests.integration.trtllm.simulation.gpu",
    "tests.integration.trtllm.upstream_mocks" if UPSTREAM_SOURCE else "asyncio",
]


@pytest.fixture(scope="session")
def wheel_directory(tmp_path_factory):
    """The unpacked wheel."""
    source = tmp_path_factory.mktemp("source")
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    ignored = shutil.ignore_patterns("__pycache__", "builtin")
    shutil.copytree(ROOT / "trtllm_dyndraft", source / "trtllm_dyndraft", ignore=ignored)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(source / "site")
    return source / "site"


@pytest.fixture(scope="session")
def fork_server_env():
    """The environment of a running fork server."""
    with tempfile.TemporaryDirectory() as directory:
        address = Path(directory, "socket")
        env = {key: value for key, value in os.environ.items() if "DYNDRAFT" not in key} | {
            fork_server.ADDRESS_VARIABLE: str(address),
            "PYTHONPATH": str(ROOT),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "TRTLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "TRTLLM_SKIP_KV_CACHE_ESTIMATION": "1",
        }
        command = [sys.executable, "-m", fork_server.__name__, *PRELOADED_MODULES]
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, process_group=0) as server:
            while not address.exists():
                assert server.poll() is None, "the fork server failed to import its modules"
                time.sleep(0.05)
            yield env


@pytest.fixture
def host(fork_server_env, wheel_directory, tmp_path):
    return Host(tmp_path, fork_server_env, wheel_directory)
