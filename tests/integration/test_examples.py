"""The examples run as they are written, on the real model."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_quickstart_answers_with_speculation(capsys):
    runpy.run_path(str(ROOT / "examples/quickstart.py"))
    text, tokens_per_step = capsys.readouterr().out.rsplit(maxsplit=1)
    assert "Paris" in text
    assert float(tokens_per_step) > 1.2


def test_the_readme_shows_the_quickstart():
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    assert code in (ROOT / "examples/quickstart.py").read_text("utf-8")


def test_the_demo_changes_length_and_keeps_the_output(capsys):
    runpy.run_path(str(ROOT / "examples/demo.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert all(f"{length} {'█' * length} " in output for length in (1, 3, 4))
    assert len(re.findall(r"x .* yes ", output)) == 3
