"""Signs files that name or hold code, so that only the account that wrote them runs that code."""

from __future__ import annotations

import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_config_path

from rlcore._base.checks import UsageError

KEY_BYTES = 32
# Signs where no key can be kept, as in a read-only home. Its signatures last until Python exits.
_PROCESS_KEY = secrets.token_bytes(KEY_BYTES)


class UntrustedError(UsageError):
    """A file would run code, and neither its signature nor the user vouches for it."""


def key_file() -> Path:
    """Return where this account's key is kept."""
    chosen = os.environ.get("RLCORE_KEY_FILE")
    return Path(chosen).expanduser() if chosen else user_config_path("rlcore") / "signing.key"


def sign(content: bytes) -> str:
    """Return this account's signature of `content`, in hexadecimal."""
    return hmac.new(_key(), content, "sha256").hexdigest()


def is_signed(content: bytes, signature: object) -> bool:
    """Say whether `signature`, which may be anything that a file held, is `sign(content)`."""
    if not isinstance(signature, str) or not signature.isascii():
        return False
    return hmac.compare_digest(signature, sign(content))


def require_trust(
    source: object,
    code: str,
    *,
    trust: bool,
    content: bytes = b"",
    signature: object = None,
    argument: str = "trust=True",
) -> None:
    """Raise `UntrustedError` unless the code in a file may run.

    It may if the caller trusts it, `RLCORE_TRUST` is 1, or this account signed it.

    Args:
        source: The file or folder, for the message.
        code: What would run, for the message.
        trust: The user's own word, from `--trust` or `trust=`.
        content: The bytes that the signature covers.
        signature: What the file holds as its signature, if anything.
        argument: How a Python script says that it trusts the file.
    """
    if trust or os.environ.get("RLCORE_TRUST") == "1" or is_signed(content, signature):
        return
    raise UntrustedError(
        f"Opening {source} would run code: {code}. It is not signed with this account's key "
        f"({key_file()}), so it may come from someone else. If you trust it, pass --trust on the "
        f"command line or {argument} in Python, or set RLCORE_TRUST=1."
    )


def _key() -> bytes:
    with suppress(OSError, RuntimeError):  # RuntimeError: the account has no home folder.
        file = key_file()
        if not file.exists():
            _create_key(file)
        key = file.read_bytes()
        if len(key) >= KEY_BYTES:  # Anyone could guess an empty or short key.
            return key
    return _PROCESS_KEY


def _create_key(file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with FileLock(f"{file}.lock", timeout=60):
        if file.exists():
            return
        # mkstemp makes a file that only its owner can read.
        descriptor, scratch = tempfile.mkstemp(dir=file.parent)
        with os.fdopen(descriptor, "w") as written:
            written.write(secrets.token_hex(KEY_BYTES))
            written.flush()
            os.fsync(descriptor)
        os.replace(scratch, file)
