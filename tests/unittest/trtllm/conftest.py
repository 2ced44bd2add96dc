import os

import pytest


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for key in [key for key in os.environ if key.startswith("TRTLLM_DYNDRAFT")]:
        monkeypatch.delenv(key)
