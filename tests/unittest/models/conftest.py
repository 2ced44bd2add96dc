import shutil

import pytest

from tests.tiny_models import write_target


@pytest.fixture(scope="session")
def pristine_llama(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def llama(pristine_llama, tmp_path):
    """The directory of a tiny Llama, which the test may change."""
    return shutil.copytree(pristine_llama, tmp_path / "llama")
