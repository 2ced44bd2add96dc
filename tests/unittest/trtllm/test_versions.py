import pytest

from trtllm_dyndraft.trtllm import versions


@pytest.mark.parametrize(
    "version", ["1.3.0", "1.3.0rc27", "1.4.0rc5.dev1+g00458fc", "1.10.0", "2.0"]
)
def test_1_3_and_later_are_supported(mocker, version):
    mocker.patch.object(versions, "get_installed_version", return_value=version)
    assert versions.get_supported_version() == version


@pytest.mark.parametrize(
    ("version", "cause"), [(None, "not installed"), ("1.2.1", "ignores"), ("0.21.0", "ignores")]
)
def test_other_versions_are_rejected_with_the_remedy(mocker, version, cause):
    mocker.patch.object(versions, "get_installed_version", return_value=version)
    assert versions.get_supported_version() is None
    with pytest.raises(ValueError, match=f"{cause}.*1.3 or later.*embedded"):
        versions.require_supported_version()
