"""Packing users' code and run folders, for Ray workers that share no disk with the sweep."""

import sys
from collections.abc import Mapping
from pathlib import Path

from rlcore._base.files import write_bytes
from rlcore.experiments.runs import folder

Files = dict[str, bytes]


def code_in(home: Path) -> Files:
    """Read the modules and packages in a folder, and anything else imported from there."""
    files = set(home.glob("*.py"))
    for package in home.glob("*/__init__.py"):
        files |= set(package.parent.rglob("*.py"))
    for name, module in list(sys.modules.items()):
        file = home.joinpath(*name.split(".")).with_suffix(".py")
        if getattr(module, "__dict__", {}).get("__file__") == str(file):
            files.add(file)
    named = {file.relative_to(home).as_posix(): file for file in files if file.is_file()}
    # A recipe that lies in rlcore's checkout must not send rlcore's own modules with it.
    return {
        name: file.read_bytes() for name, file in named.items() if not name.startswith("rlcore/")
    }


def pack(home: Path) -> Files:
    """Read all the files of a run's folder."""
    files = (file for file in home.rglob("*") if file.is_file() and not file.name.startswith("."))
    return {file.relative_to(home).as_posix(): file.read_bytes() for file in files}


def unpack(files: Mapping[str, bytes], home: Path) -> None:
    """Write what was packed."""
    # The old summary goes first and the new one comes last, so half a folder is never finished.
    (home / folder.SUMMARY).unlink(missing_ok=True)
    for name in sorted(files, key=lambda name: (name == folder.SUMMARY, name != folder.CONFIG)):
        write_bytes(home / name, files[name])
