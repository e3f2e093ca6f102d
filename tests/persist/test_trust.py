import hmac
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlcore._persist.trust import UntrustedError, is_signed, key_file, require_trust, sign


@pytest.fixture(autouse=True)
def key(tmp_path, monkeypatch):
    file = tmp_path / "config" / "signing.key"
    monkeypatch.setenv("RLCORE_KEY_FILE", str(file))
    return file


def test_a_signature_holds_only_for_its_content_and_its_key(tmp_path, monkeypatch):
    signature = sign(b"mine")
    assert is_signed(b"mine", signature)
    assert not is_signed(b"edited", signature)
    monkeypatch.setenv("RLCORE_KEY_FILE", str(tmp_path / "another.key"))
    assert not is_signed(b"mine", signature)


@pytest.mark.parametrize("signature", [None, "", "é", "\ud800", 3, ["a"]])
def test_anything_else_in_place_of_a_signature_is_refused(signature):
    with pytest.raises(UntrustedError, match=r"got would run code: extra\.py.*--trust.*TRUST=1"):
        require_trust("got", "extra.py", trust=False, content=b"x", signature=signature)


def test_the_user_may_trust_an_unsigned_file(monkeypatch):
    require_trust("got", "extra.py", trust=True)
    monkeypatch.setenv("RLCORE_TRUST", "1")
    require_trust("got", "extra.py", trust=False)
    monkeypatch.setenv("RLCORE_TRUST", "0")
    with pytest.raises(UntrustedError):
        require_trust("got", "extra.py", trust=False)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no permission bits")
def test_only_its_owner_can_read_the_key(key):
    sign(b"")
    assert key_file() == key
    assert stat.S_IMODE(key.stat().st_mode) == 0o600


def test_jobs_that_start_together_agree_on_the_key():
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(sign, [b"x"] * 8))) == 1


def test_signing_works_where_no_key_can_be_kept(key):
    key.parent.write_text("A file stands where the folder would be.")
    assert is_signed(b"x", sign(b"x"))


def test_an_empty_key_is_not_used(key):
    key.parent.mkdir()
    key.touch()
    assert not is_signed(b"x", hmac.new(b"", b"x", "sha256").hexdigest())
