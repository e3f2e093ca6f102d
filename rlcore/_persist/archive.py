"""A state tree in one checksummed safetensors file. Reading one runs no code.

Only a checkpoint may hold pickles. It is then signed, and is read only if it is trusted.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from rlcore._base import limits
from rlcore._base.checks import MISREADINGS, UsageError
from rlcore._base.files import PathLike, replacing
from rlcore._persist import nodes, trust, values
from rlcore._persist.encoding import DTYPE_NAMES, STORABLE, Decoder, Encoder
from rlcore._persist.migrations import VERSION, class_name
from rlcore._persist.nodes import bytes_of

_CONSTANT = "constant-{}.safetensors"
_NAMED_PICKLES = 20


class DamagedFileError(UsageError):
    """A file of ours that has been cut short or changed."""


class Contents(NamedTuple):
    """What a file holds, and the version of the formats that it was written in."""

    header: dict[str, Any]
    state: dict[str, Any]
    version: int


LastingArrays = Mapping[tuple[int, str], Collection[str]]
"""The checksums of the large arrays that a run began with, by their sizes and types."""


def lasting_arrays(first: object) -> LastingArrays:
    """Note the large arrays in a run's first state. Those that stay the same are stored once."""
    found = defaultdict(set)
    for node in nodes.nodes_in(first):
        for array in node.pieces if isinstance(node, nodes.Pickled) else [node]:
            if values.is_tensor(array) and array.is_cpu and array.dtype.itemsize != 2:
                array = array.numpy(force=True)
            if isinstance(array, np.ndarray) and array.nbytes >= values.CONSTANT_BYTES:
                found[array.size, array.dtype.str].add(_name_of(array))
    return found


def _name_of(array: np.ndarray) -> str:
    raw, form = bytes_of(array), zlib.crc32(f"{array.dtype} {array.shape}".encode())
    return f"{zlib.crc32(raw):08x}{zlib.adler32(raw, form):08x}"


def write(
    path: PathLike,
    kind: str,
    header: Mapping[str, object],
    state: object,
    lasting: LastingArrays | None = None,
) -> None:
    """Write `state` atomically. `header` is JSON, readable with any safetensors viewer.

    With `lasting`, large arrays that are read-only or unchanged go in files of their own beside it,
    which later files share.
    """

    def store_apart(array: np.ndarray) -> str | None:
        if lasting is None or array.nbytes < values.CONSTANT_BYTES:
            return None
        is_constant = values.is_constant(array)
        alike = lasting.get((array.size, array.dtype.str), ())
        if not (is_constant or alike):
            return None
        if (name := _name_of(array)) not in alike and not is_constant:
            return None
        if not (file := Path(path).parent / _CONSTANT.format(name)).exists():
            write(file, "constant", {}, {"array": array})
        return name

    encoder = Encoder(store_apart)
    arrays = encoder.encode(state)
    metadata = {"format": f"rlcore.{kind}", "version": str(VERSION), "header": json.dumps(header)}
    metadata["crc32"] = _checksum(metadata["header"], arrays)
    if encoder.apart:
        metadata["constants"] = " ".join(encoder.apart)
    if encoder.pickled:
        if kind != "checkpoint":
            raise UsageError(
                f"{encoder.pickled[0]} has no plain form, and an {kind} file needs one."
            )
        metadata["pickled"] = ", ".join(list(dict.fromkeys(encoder.pickled))[:_NAMED_PICKLES])
        metadata["signature"] = trust.sign(_digest(metadata, arrays, encoder.apart.__getitem__))
    _write_arrays(path, metadata, arrays)


def _write_arrays(path: PathLike, metadata: dict[str, str], arrays: dict[str, np.ndarray]) -> None:
    # Written here, since safetensors' own writer ignores the umask and, if it is killed, leaves a
    # nameless scratch file. Wide types go first, which aligns every array.
    names = sorted(arrays, key=lambda name: -arrays[name].itemsize)
    table: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        array, start = arrays[name], end
        end += array.nbytes
        code = STORABLE[DTYPE_NAMES[array.dtype]]
        table[name] = {"dtype": code, "shape": array.shape, "data_offsets": (start, end)}
    head = json.dumps(table, separators=(",", ":")).encode()
    head += b" " * (-len(head) % 8)
    limits.within(f"The header of {path}, in bytes,", len(head), limits.HEADER_BYTES)
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.write(len(head).to_bytes(8, "little") + head)
        file.writelines(bytes_of(arrays[name]) for name in names)


def read(path: PathLike, kind: str, mapped: bool = False, is_trusted: bool = False) -> Contents:
    """Read a file of this kind. Hand its state to `state.load` or `state.restore`.

    With `mapped`, arrays stay on disk until they are read, so copy those that must last. A file
    with pickles is refused unless this account signed it, or the user trusts it.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no {kind} file at {path}.")
    with _reading(path, kind):
        metadata, arrays = _sound_contents(path, kind, mapped)
        header, version = json.loads(metadata["header"]), int(metadata["version"])
        if "class" in header:
            header["class"] = class_name(header["class"], version)
        constant = functools.cache(functools.partial(_read_constant, Path(path).parent))
        if has_pickles := kind == "checkpoint" and "pickled" in metadata:
            trust.require_trust(
                path,
                f"the pickled values of {metadata['pickled']}",
                trust=is_trusted,
                content=_digest(metadata, arrays, constant),
                signature=metadata.get("signature"),
                argument="Checkpoint(trust=True)",
            )
        state = Decoder(arrays, constant, has_pickles).decode()
        return Contents(dict(header), dict(state), version)


def require_signed(path: PathLike) -> None:
    """Refuse a checkpoint that is damaged, or holds pickles that this account has not signed."""
    read(path, "checkpoint", mapped=True)


def sign(path: PathLike) -> None:
    """Sign a sound checkpoint that holds pickles with this account's key, so that it is trusted."""
    with _reading(path, "checkpoint"):
        metadata, arrays = _sound_contents(path, "checkpoint", mapped=True)
        if "pickled" not in metadata:
            return
        digest = _digest(metadata, arrays, functools.partial(_read_constant, Path(path).parent))
    if not trust.is_signed(digest, metadata.get("signature")):
        _write_arrays(path, metadata | {"signature": trust.sign(digest)}, arrays)


@contextlib.contextmanager
def _reading(path: PathLike, kind: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (safetensors.SafetensorError, *MISREADINGS) as error:
        raise DamagedFileError(
            f"{path} is damaged, or is not an rlcore {kind} file ({error}). Use another copy of it."
        ) from None


def _sound_contents(
    path: PathLike, kind: str, mapped: bool
) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    metadata = _metadata_of(path)
    _check_format(path, metadata, kind)
    arrays = _arrays_in(path, mapped)
    if metadata.get("crc32") != _checksum(metadata.get("header", ""), arrays):
        raise DamagedFileError(f"{path} is damaged: its checksum is wrong. Use another copy of it.")
    return metadata, arrays


def _digest(
    metadata: dict[str, str], arrays: dict[str, np.ndarray], constant: Callable[[str], np.ndarray]
) -> bytes:
    """What a signature covers: everything that the file holds, and the files that it refers to."""
    apart = {f"constant {name}": constant(name) for name in metadata.get("constants", "").split()}
    digest = hashlib.sha256(json.dumps([metadata["version"], metadata["header"]]).encode())
    for name, array in (*sorted(arrays.items()), *sorted(apart.items())):
        digest.update(json.dumps([name, array.dtype.str, array.shape]).encode())
        digest.update(bytes_of(array))
    return b"checkpoint\0" + digest.digest()


def _metadata_of(path: PathLike) -> dict[str, str]:
    with open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
    if size <= Path(path).stat().st_size:  # Or else it is another kind of file.
        limits.within(f"The header of {path}, in bytes,", size, limits.HEADER_BYTES)
    with safetensors.safe_open(path, "numpy") as opened:
        return dict(opened.metadata() or {})


def _read_constant(folder: Path, name: str) -> np.ndarray:
    if not (file := folder / _CONSTANT.format(f"{int(name, 16):016x}")).is_file():
        raise DamagedFileError(f"{file} is missing. Copy the whole folder of checkpoints.")
    array: np.ndarray = read(file, "constant", mapped=True).state["array"]
    return array


def drop_unused_constants(folder: Path, users: Iterable[Path]) -> None:
    """Remove the files of read-only arrays that none of the files `users` refers to."""
    if found := set(folder.glob(_CONSTANT.format("*"))):
        with contextlib.suppress(safetensors.SafetensorError):  # Then any may be in use.
            used = " ".join(_metadata_of(user).get("constants", "") for user in users).split()
            for file in found - {folder / _CONSTANT.format(name) for name in used}:
                file.unlink(missing_ok=True)


def _arrays_in(path: PathLike, mapped: bool) -> dict[str, np.ndarray]:
    """The arrays of a file whose table safetensors has found sound."""
    raw = np.asarray(np.memmap(path, np.uint8, "c")) if mapped else np.fromfile(path, np.uint8)
    body = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    table = json.loads(raw[8:body].tobytes())
    del table["__metadata__"]
    dtypes = {code: name for name, code in STORABLE.items()}
    return {
        name: raw[body:][slice(*at["data_offsets"])].view(dtypes[at["dtype"]]).reshape(at["shape"])
        for name, at in table.items()
    }


def _check_format(path: PathLike, metadata: dict[str, str], kind: str) -> None:
    found = metadata.get("format", "")
    if found != f"rlcore.{kind}":
        if found.startswith("rlcore."):
            raise UsageError(f"{path} is an {found.replace('.', ' ')} file; an {kind} is needed.")
        raise DamagedFileError(f"{path} is not an rlcore {kind} file: another program wrote it.")
    if not metadata.get("version", "").isdecimal():
        raise DamagedFileError(f"{path} is damaged: it has no format version.")
    if int(metadata["version"]) > VERSION:
        raise UsageError(
            f"{path} has format version {metadata['version']}, and this rlcore reads up to "
            f"{VERSION}. Upgrade rlcore."
        )


def _checksum(header: str, arrays: dict[str, np.ndarray]) -> str:
    crc = zlib.crc32(header.encode())
    for name in sorted(arrays):
        array = arrays[name]
        crc = zlib.crc32(f"{name} {DTYPE_NAMES[array.dtype]} {array.shape}".encode(), crc)
        crc = zlib.crc32(bytes_of(array), crc)
    return f"{crc:08x}"
