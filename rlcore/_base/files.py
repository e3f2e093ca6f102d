"""Writing files whole or not at all, and reading text however it was saved."""

import json
import math
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import charset_normalizer

from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._base.limits import NESTING

PathLike = str | os.PathLike[str]
_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]


def as_path(name: str, value: object) -> Path:
    """Return `value` as a path, with `~` expanded."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise UsageTypeError(f"{name} must be a path, got {value!r}.")
    return Path(value).expanduser()


def require_writable(path: Path) -> None:
    """Make a file's folder and check that it can be written, before any work depends on it."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder; give the path of a file inside it.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UsageError(
            f"Can't write in {path.parent} ({error.strerror}). Choose another place."
        ) from None


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once the block has written it."""
    target = Path(path)
    if target.is_dir():
        raise UsageError(f"{target} is a folder; give the path of a file inside it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".partial-{uuid.uuid4().hex[:8]}-{target.name[-60:]}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        os.replace(scratch, target)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(scratch), scratch):
            raise OSError(error.errno, error.strerror, str(target)) from None
        raise
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_bytes(path: PathLike, content: bytes) -> None:
    """Write a file atomically."""
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_json(path: PathLike, content: object) -> None:
    """Write indented JSON atomically."""
    write_bytes(path, f"{json.dumps(content, indent=2, default=str)}\n".encode())


def copy(source: PathLike, target: PathLike) -> None:
    """Copy a file atomically."""
    with replacing(target) as scratch:
        shutil.copyfile(source, scratch)


def decode(raw: bytes, source: object = "The file") -> str:
    """Decode UTF-8, UTF-16 or Windows-1252. Text that would come out garbled is refused."""
    # With a sample of one byte, the first encoding that fits the whole file is taken. Statistics
    # on a larger one mistake short headers with signs such as ° for another encoding.
    found = charset_normalizer.from_bytes(
        raw,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    if found is None:
        raise UsageError(
            f"{source} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."
        )
    text = str(found)
    if "\0" in text and re.search("\0[^\0]\0", text):  # These zeros are halves of UTF-16 letters.
        text = text.replace("\0", "")
        if raw not in (text.encode("utf-16-le"), text.encode("utf-16-be")):
            raise UsageError(
                f"{source} seems to be UTF-16 that was cut short, or that has no byte-order mark. "
                "Export it again, or save it as UTF-8."
            )
    return text


def read_json(path: PathLike) -> Any:
    """Read JSON, naming the place of a syntax error."""
    text = decode(Path(path).read_bytes(), path)
    try:
        content = json.loads(text)
        level = [content]
        for _ in range(NESTING + 1):
            holders = (each for each in level if isinstance(each, dict | list))
            contents = (each.values() if isinstance(each, dict) else each for each in holders)
            level = [value for each in contents for value in each]
        if not level:
            return content
    except RecursionError:
        pass
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}."
        ) from None
    except ValueError:
        raise UsageError(f"{path} has a number with more digits than Python's limit.") from None
    raise UsageError(f"{path} is nested past the limit of {NESTING} levels.")
