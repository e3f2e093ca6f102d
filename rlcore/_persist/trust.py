"""Signs files that name or hold code, so that only the account that wrote them runs that code."""

from __future__ import annotations

import hmac
import importlib
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_config_path

from rlcore._base.checks import UsageError

VARIABLE = "RLCORE_TRUST"
KEY_BYTES = 32
# Signs where no key can be kept, as in a read-only home. Its signatures last until Python exits.
_PROCESS_KEY = secrets.token_bytes(KEY_BYTES)
_BUILTIN_MODULES = (
    "rlcore.envs",
    "rlcore.envs.adapters.atari",
    "rlcore.wrappers",
    "gymnasium.wrappers",
)
_MODULE_AND_NAME = re.compile(r"[^\W\d][\w.-]*:[^\W\d]")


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
        trust: Whether the user trusts it, by `--trust` or `trust=`.
        content: The bytes that the signature covers.
        signature: What the file holds as its signature, if anything.
        argument: How a Python script says that it trusts the file.
    """
    if trust or os.environ.get(VARIABLE) == "1" or is_signed(content, signature):
        return
    raise UntrustedError(
        f"Opening {source} would run code: {code}. This account has not signed it, so it may come "
        f"from someone else. If you trust it, pass --trust on the command line or {argument} in "
        "Python, or set RLCORE_TRUST=1."
    )


@contextmanager
def trusting(trust: bool) -> Iterator[None]:
    """If `trust` is true, set `RLCORE_TRUST=1` for the block and the processes that it starts."""
    before = os.environ.get(VARIABLE)
    if trust:
        os.environ[VARIABLE] = "1"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(VARIABLE, None)
        else:
            os.environ[VARIABLE] = before


def is_builtin_class(reference: str) -> bool:
    """Say whether `module:Name` is one of rlcore's envs or wrappers, or a Gymnasium wrapper."""
    module, _, name = reference.partition(":")
    # RecordVideo would write files wherever its arguments say.
    if module not in _BUILTIN_MODULES or name == "RecordVideo":
        return False
    package = importlib.import_module(module)
    return name in package.__all__ and isinstance(getattr(package, name), type)


def imports_in(arguments: object) -> list[str]:
    """List the texts like `module:Name` in an env's arguments. It may pass one on to `make`."""
    if isinstance(arguments, str):
        return [arguments] if _MODULE_AND_NAME.match(arguments) else []
    if isinstance(arguments, dict):
        arguments = list(arguments.values())
    if isinstance(arguments, list | tuple | set):
        return [found for item in arguments for found in imports_in(item)]
    return []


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
    from filelock import FileLock  # Importing it takes a tenth of a second.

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
