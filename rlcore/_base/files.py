"""Writing files whole or not at all, and reading text however it was saved."""

from __future__ import annotations

import codecs
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlcore._base.checks import UsageError

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once the block has written it."""
    target = Path(path)
    if target.is_dir():
        raise UsageError(f"{target} is a folder; give the path of a file inside it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".partial-{uuid.uuid4().hex[:8]}-{target.name}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        os.replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: PathLike, content: Any) -> None:
    """Write indented JSON atomically."""
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")


def decode(raw: bytes) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252, with or without a byte-order mark."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    head = raw[:400]
    if head.count(0) * 4 > len(head):
        little_endian = head[1::2].count(0) > head[::2].count(0)
        return raw.decode("utf-16-le" if little_endian else "utf-16-be", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def read_json(path: PathLike) -> Any:
    """Read JSON, naming the place of a syntax error."""
    try:
        return json.loads(decode(Path(path).read_bytes()))
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}."
        ) from None
