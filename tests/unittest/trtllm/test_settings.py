import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from trtllm_dyndraft.trtllm.settings import ExtensionSettings


@pytest.mark.parametrize("value", ["", "0", "off", " OFF "])
def test_the_variable_can_be_off(monkeypatch, value):
    monkeypatch.setenv("TRTLLM_DYNDRAFT", value)
    assert ExtensionSettings.from_environment() is None


def test_the_other_variables_configure_auto(mocker):
    names = {"": "Auto", "_MIN_DRAFT_LEN": "2", "_SAVE_PROFILE": "p.json", "_STATS_FILE": "s.jsonl"}
    mocker.patch.dict(os.environ, {f"TRTLLM_DYNDRAFT{key}": value for key, value in names.items()})
    settings = ExtensionSettings.from_environment()
    assert (settings.auto.min_draft_len, settings.auto.save_profile) == (2, Path("p.json"))
    assert settings.stats_files == [Path("s.jsonl")]


@pytest.mark.parametrize(
    ("mode", "max_graphs", "message"),
    [
        ("1", "", "use auto, static or off"),
        ("auto", "many", "TRTLLM_DYNDRAFT_MAX_GRAPHS='many': .*integer"),
        ("static", "8", "TRTLLM_DYNDRAFT_MAX_GRAPHS needs TRTLLM_DYNDRAFT=auto"),
    ],
)
def test_an_invalid_variable_is_named(monkeypatch, mode, max_graphs, message):
    monkeypatch.setenv("TRTLLM_DYNDRAFT", mode)
    monkeypatch.setenv("TRTLLM_DYNDRAFT_MAX_GRAPHS", max_graphs)
    with pytest.raises(ValueError, match=message):
        ExtensionSettings.from_environment()


def test_the_arguments_of_the_autodeploy_backend_carry_no_settings():
    assert ExtensionSettings.from_llm_args(SimpleNamespace(max_num_tokens=8)) is None
