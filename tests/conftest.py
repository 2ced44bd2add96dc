"""Settings and fixtures that all tests share."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

if not Path("/dev/nvidiactl").exists():  # Triton's interpreter then runs the kernels on the CPU.
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:  # Thread pools of parallel workers would contend for cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def device():
    """The device on which the Triton kernels run."""
    import torch

    return torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    from tests.trained_models import train_models

    return train_models(tmp_path_factory.mktemp("trained"))


def pytest_addoption(parser):
    parser.addoption("--gsm8k", help="GSM8K's test.jsonl, for the accuracy tests to run on")
