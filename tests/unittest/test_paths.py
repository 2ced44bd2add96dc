"""Output paths are validated before the work, and published atomically after it."""

import os
import stat
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from trtllm_dyndraft.paths import (
    UserPath,
    is_temporary_path,
    publish_directory,
    publish_file,
    publish_text,
    validate_output_path,
    validate_output_paths,
)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if path.is_file()}


def publish_files(path, files):
    with publish_directory(path) as directory:
        for name, text in files.items():
            (directory / name).write_text(text)


def test_a_user_path_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert TypeAdapter(UserPath).validate_python("~/a") == tmp_path / "a"


def test_validation_returns_an_absolute_path_and_creates_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert validate_output_path(Path("a/b.json")) == tmp_path / "a/b.json"
    assert not list(tmp_path.iterdir())


def test_an_unwritable_path_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="is a directory"):
        validate_output_path(tmp_path)
    with pytest.raises(ValueError, match="not writable"):
        validate_output_path(tmp_path / "file/a")
    for read_only_path in (tmp_path, tmp_path / "file"):  # chmod has no effect on root
        monkeypatch.setattr(os, "access", lambda path, _, denied=read_only_path: path != denied)
        with pytest.raises(ValueError, match="not writable"):
            validate_output_path(tmp_path / "file")


def test_an_output_differs_from_the_inputs_and_the_other_outputs(tmp_path):
    path, link = tmp_path / "a", tmp_path / "link"
    link.symlink_to(path)
    validate_output_paths([path, None], [tmp_path / "b", None])
    for outputs, inputs in [([path], [str(path)]), ([link], [path]), ([path, link], [])]:
        with pytest.raises(ValueError, match="also an input or another output"):
            validate_output_paths(outputs, inputs)


def test_a_file_keeps_its_symbolic_link_and_mode(tmp_path):
    path, link = tmp_path / "new/a", tmp_path / "link"
    publish_text(path, "previous")
    path.chmod(0o640)
    link.symlink_to(path)
    publish_text(link, "é")
    assert link.is_symlink()
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == ("é".encode(), 0o640)


def test_a_stream_is_written_directly(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        publish_text(validate_output_path(path), "text")
        assert reader.read() == "text"
    assert path.is_fifo()


def test_an_exception_in_the_block_changes_nothing(tmp_path):
    def write_and_interrupt(path):
        path.write_text("new")
        raise KeyboardInterrupt

    publish_text(tmp_path / "a", "previous")
    with pytest.raises(KeyboardInterrupt), publish_file(tmp_path / "a") as path:
        write_and_interrupt(path)
    with pytest.raises(KeyboardInterrupt), publish_directory(tmp_path) as directory:
        write_and_interrupt(directory / "a")
    assert is_temporary_path(path)
    assert not is_temporary_path(tmp_path / "a")
    assert (len(list(tmp_path.iterdir())), read_files(tmp_path)) == (1, {"a": "previous"})


def test_a_directory_keeps_its_other_files_and_modes(tmp_path):
    directory = tmp_path / "new"
    publish_files(directory, {"a": "1", "b": "1", "notes": "1"})
    (directory / "a").chmod(0o640)
    for files in ({"a": "2", "b": "2"}, {"a": "2", "b": "3"}, {"a": "2", "b": "3"}):
        publish_files(directory, files)
        assert read_files(directory) == files | {"notes": "1"}
    assert len(list(directory.iterdir())) == 3
    assert stat.S_IMODE((directory / "a").stat().st_mode) == 0o640


@pytest.mark.parametrize("is_renamed", [False, True])
@pytest.mark.parametrize("failing_index", range(4))
def test_a_directory_never_mixes_versions(tmp_path, monkeypatch, failing_index, is_renamed):
    previous_files = {"a": "1", "b": "1"}
    publish_files(tmp_path, previous_files)
    replace, snapshots = Path.replace, []

    def replace_or_interrupt(source, destination):
        is_failing = len(snapshots) == failing_index
        if is_renamed or not is_failing:
            replace(source, destination)
        snapshots.append(read_files(tmp_path))
        if is_failing:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", replace_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        publish_files(tmp_path, {"a": "2", "b": "2"})
    assert all(len(set(files.values())) <= 1 and list(files) != ["b"] for files in snapshots)
    assert (len(list(tmp_path.iterdir())), read_files(tmp_path)) == (2, previous_files)
