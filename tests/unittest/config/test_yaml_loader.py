"""An invalid config file gives one line that names the file and the cause."""

import pytest

from trtllm_dyndraft.config.yaml_loader import MAX_YAML_SIZE, load_config


def create_alias_chain(template, count):
    lines = [f"a{i}: &a{i} {template.replace('*', f'*a{i - 1}')}" for i in range(1, count)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


INVALID_FILES = {
    "boolean": ("max_batch_size: yes", "max_batch_size=True: expected a number"),
    "nested boolean": (
        "speculative_config: {auto_config: {max_graphs: on}}",
        "speculative_config.auto_config.max_graphs=True",
    ),
    "octal": ("max_batch_size: 010", "'010' is not a decimal number: remove the leading 0"),
    "base 60": ("a: {4:4, 8:2}", "column 5: '4:4' is not a decimal number: add a space after"),
    "deep flow": ("a: " + "[" * 5000 + "]" * 5000, "nested more than 32"),
    "deep block": ("".join(" " * i + "a:\n" for i in range(600)), "nested more than 32"),
    "deep aliases": (create_alias_chain("[*]", 2000), "nested more than 32"),
    "alias bomb": (create_alias_chain("[*, *, *, *, *, *, *, *, *]", 12), "aliases expand"),
    "merge bomb": (create_alias_chain("{<<: [*, *, *, *, *, *, *, *]}", 12), "aliases expand"),
    "recursive alias": ("a: &a [*a]", "refers to a value that contains it"),
    "undefined alias": ("a: *b", "undefined alias 'b'"),
    "invalid date": ("revision: 2024-13-45", "line 1, column 11: '2024-13-45' is not a valid"),
    "invalid tag": ("a: !!bool maybe", "'maybe' is not a valid bool"),
    "huge integer": ("a: " + "9" * 5000, "is not a valid int"),
    "sequence key": ("[a]: 1", "unhashable key"),
    "two documents": ("a: 1\n---\nb: 1", "expected a single document"),
    "control character": ("a: \x00", "unacceptable character"),
    "too large": ("#" * (MAX_YAML_SIZE + 1), "larger than"),
}


@pytest.mark.parametrize(("text", "cause"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_an_error_is_one_line_with_the_file_and_the_cause(tmp_path, text, cause):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ValueError, match=cause) as error:
        load_config(path)
    assert str(error.value).startswith(str(path))
    assert "\n" not in str(error.value)


def test_aliases_and_merge_keys_load(tmp_path):
    (path := tmp_path / "config.yaml").write_text("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\nc: *a")
    assert load_config(path) == {
        "a": {"x": 1, "y": 2},
        "b": {"x": 1, "y": 3},
        "c": {"x": 1, "y": 2},
    }
