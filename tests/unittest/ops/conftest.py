import functools
import importlib.util
import inspect
from types import SimpleNamespace

import pytest
import torch


@pytest.fixture
def interpreter():
    if not importlib.util.find_spec("triton"):
        return None
    return importlib.import_module("triton.runtime.interpreter")


@pytest.fixture(autouse=True)
def backport_interpreter_index(interpreter, monkeypatch):
    """Triton 3.6's interpreter calls `int` on a 1-D array, which NumPy rejects since 2.4."""
    if interpreter is None or not interpreter.triton.__version__.startswith("3.6."):
        return
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor_and_index)


@pytest.fixture(autouse=True)
def cache_interpreter_reflection(interpreter, monkeypatch):
    """Each device function call inspects `triton.language` again: a third of the run time."""
    if not hasattr(interpreter, "_patch_builtin"):
        return
    patch_builtins, is_builtin = interpreter._patch_builtin, interpreter.tl.core.is_builtin

    @functools.cache
    def list_builtin_names(package):
        return [name for name, _ in inspect.getmembers(package, is_builtin)]

    def patch_builtins_once(package, *args):
        if any(is_builtin(getattr(package, name)) for name in list_builtin_names(package)[:1]):
            patch_builtins(package, *args)

    monkeypatch.setattr(interpreter, "_patch_builtin", patch_builtins_once)


@pytest.fixture
def backend(request, device):
    """The back end that an indirect parameter names: its `import_module` and its `device`."""
    if request.param == "triton":
        pytest.importorskip("triton")
    return SimpleNamespace(
        import_module=lambda name: importlib.import_module(
            f"trtllm_dyndraft.ops.{request.param}.{name}"
        ),
        device=device if request.param == "triton" else torch.device("cpu"),
    )
