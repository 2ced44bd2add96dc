"""Build script. The metadata is in pyproject.toml; this adds the start-up hook to the wheel."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# `site` executes this line at every interpreter start. Without the variable, it imports nothing.
STARTUP_HOOK = (
    'import os; os.environ.get("TRTLLM_DYNDRAFT", "").strip().lower() in ("", "0", "off") '
    'or __import__("trtllm_dyndraft.trtllm.startup", fromlist=["*"]).install_import_hook()\n'
)


class BuildWithStartupHook(build_py):
    def run(self):
        super().run()
        self.mkpath(self.build_lib)
        Path(self.build_lib, "trtllm_dyndraft.pth").write_text(STARTUP_HOOK, encoding="utf-8")


setup(cmdclass={"build_py": BuildWithStartupHook})
