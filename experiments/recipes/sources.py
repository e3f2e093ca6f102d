"""Finding the object that `my_file.py:name` or `my.module:name` stands for."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rlcore._base.checks import UsageError, suggestion

_run: dict[str, tuple[ModuleType, bytes]] = {}
"""By module name, each file's module and the source that it was run from."""
_running: list[Path] = []
_users_folders: set[Path] = set()
_users_modules: set[str] = set()


def split(reference: str) -> tuple[str, str]:
    """Split a reference into its file or module and the name in it, which may be empty."""
    if reference.endswith(".py") or ":" not in reference:
        return reference, ""
    source, _, name = reference.rpartition(":")
    return source, name


def names_config(reference: str) -> bool:
    """Whether it names an offline config, and not a recipe."""
    return reference.lower().endswith((".json5", ".json"))


def short_name(reference: str) -> str:
    """Drop a reference's folders, so that a run stays the same when its recipe moves."""
    return reference.replace("\\", "/").rpartition("/")[2]


def shown(value: str) -> str:
    """Shorten a reference to a file for a label. Any other value stays as it is."""
    return short_name(value) if file_of(value) else value


def file_of(reference: str) -> Path | None:
    """The file that a reference names, if it names one."""
    source = split(reference)[0]
    return Path(source).expanduser() if source.endswith(".py") else None


def relocated(reference: str, move: Callable[[Path], Path]) -> str:
    """Apply `move` to the path of the file that a reference names."""
    file, name = file_of(reference), split(reference)[1]
    return reference if file is None else f"{move(file)}{':' * bool(name)}{name}"


def nearest(path: Path) -> str:
    """Suggest a name for the first part of a path that does not exist."""
    missing = next((p for p in reversed([path, *path.parents]) if not p.exists()), path)
    return suggestion(
        missing.name, (each.name for each in missing.parent.glob(f"*{missing.suffix}"))
    )


def require_file(path: Path) -> None:
    """Refuse a missing file, naming the nearest."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}.{nearest(path)}")


def load(source: str, again: bool = True) -> ModuleType:
    """Import a module or run a file. Unless `again` is true, an unchanged file runs only once."""
    note_as_users(source)
    file = file_of(source)
    return _import(source) if file is None else _run_file(file, again)


def find(reference: str, again: bool = True) -> Any:
    """`load` the file or module, and return the named object."""
    source, name = split(reference)
    module = load(source, again)
    if name and hasattr(module, name):
        return getattr(module, name)
    own = [
        key
        for key, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not key.startswith("_")
    ]
    public = [key for key in dir(module) if not key.startswith("_")]
    hint = (
        suggestion(name, own)
        or suggestion(name, public)
        or f" It defines {', '.join(own) or 'no function or class'}."
    )
    if not name:
        raise UsageError(f"Say what to take from the file, as in {source}:NAME.{hint}")
    raise UsageError(f"{source} has no {name!r}.{hint}")


def _import(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name!r} is neither a file that ends in .py nor a module's name.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"There is no module {name!r}. For a file, write {name}.py.") from None


def _run_file(path: Path, again: bool) -> ModuleType:
    require_file(path)
    path, source = path.resolve(), path.read_bytes()
    # As under `python my_file.py`, the file can import its neighbours.
    if str(path.parent) in sys.path:
        sys.path.remove(str(path.parent))
    sys.path.insert(0, str(path.parent))
    name = path.stem
    there, (ours, _) = sys.modules.get(name), _run.get(name, (None, b""))
    if there is not None and there is not ours:
        # A neighbour has imported it, and a second copy would have classes of its own.
        if not again and getattr(there, "__file__", None) == str(path):
            return there
    if there not in (None, ours) or not name.isidentifier():
        name = f"_rlcore_{name.replace('.', '_')}"
    if not again and name in _run and sys.modules.get(name) is (module := _run[name][0]):
        if (module.__file__, _run[name][1]) == (str(path), source):
            return module
    module = sys.modules[name] = ModuleType(name)  # Dataclasses and pickle look classes up there.
    module.__file__, module.__spec__ = str(path), importlib.util.spec_from_file_location(name, path)
    _run[name] = module, b"\0"  # Until it has run to its end.
    _running.append(path)
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    finally:
        _running.pop()
    _run[name] = module, source
    return module


def is_running_a_file() -> bool:
    """Whether the top level of a user's file is being run by `load`."""
    return bool(_running)


def note_as_users(source: str) -> None:
    """Count a named file and its neighbours, or a named module, as the user's own code."""
    if (file := file_of(source)) is None:
        _users_modules.add(source)
    else:
        _users_folders.add(file.resolve().parent)


def is_users(module: str, file: Path) -> bool:
    """Whether a module is one that the user has named, or is imported from beside such a file."""
    if module.partition(".")[0] == "rlcore":
        return False
    if any(f"{module}.".startswith(f"{named}.") for named in _users_modules):
        return True
    depth = module.count(".") + (file.name == "__init__.py")
    return not _users_folders.isdisjoint(file.resolve().parents[depth : depth + 1])
