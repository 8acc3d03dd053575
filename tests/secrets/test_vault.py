import pytest

from sandyard import DataLoss, FailedPrecondition
from sandyard_server.secrets import Vault


def test_a_sealed_value_opens_only_with_its_key_and_in_its_place(tmp_path):
    vault = Vault.from_file(tmp_path / "key", create=True)
    sealed = vault.seal(b"value", "here")
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600
    assert sealed != vault.seal(b"value", "here")
    assert Vault.from_file(tmp_path / "key", create=True).unseal(sealed, "here") == b"value"
    for opener, data, place, problem in [
        (vault, sealed, "there", "damaged"),
        (vault, sealed[:-1], "here", "damaged"),
        (vault, sealed[:6], "here", "damaged"),
        (vault, b"\x02" + sealed[1:], "here", "format"),
        (Vault(b"x" * 32), sealed, "here", "another key"),
    ]:
        with pytest.raises(DataLoss, match=problem):
            opener.unseal(data, place)


def test_a_named_key_file_must_exist_and_be_long_enough(tmp_path):
    with pytest.raises(FailedPrecondition, match="No such file"):
        Vault.from_file(tmp_path / "key", create=False)
    (tmp_path / "key").write_text("password\n")
    with pytest.raises(FailedPrecondition, match="openssl rand"):
        Vault.from_file(tmp_path / "key", create=False)


def test_saving_the_key_file_in_an_editor_keeps_the_key(tmp_path):
    sealed = Vault(b"k" * 64).seal(b"value", "here")
    for content in (b"k" * 64 + b"\r\n", b"\xef\xbb\xbf" + b"k" * 64 + b"\n\n"):
        (tmp_path / "key").write_bytes(content)
        assert Vault.from_file(tmp_path / "key", create=False).unseal(sealed, "here") == b"value"
