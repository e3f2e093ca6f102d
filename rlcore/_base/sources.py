"""Finds the user's object that a reference such as `my_file.py:name` or `my.module:name` names."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from rlcore._base.checks import UsageError, suggestion

_run_from: WeakKeyDictionary[ModuleType, bytes | None] = WeakKeyDictionary()
"""The source of each module that `run_file` made, or None if it has not run to its end."""
_running: list[Path] = []
_users_folders: set[Path] = set()
_users_modules: set[str] = set()


def split(reference: str) -> tuple[str, str]:
    """Split a reference into its file or module and the name in it, which may be empty."""
    if reference.endswith(".py") or ":" not in reference:
        return reference, ""
    source, _, name = reference.rpartition(":")
    return source, name


def short_name(reference: str) -> str:
    """Drop a reference's folders, so that a run stays the same when its recipe moves."""
    return reference.replace("\\", "/").rpartition("/")[2]


def shown(value: str) -> str:
    """Shorten a reference to a file for a label. Any other value stays as it is."""
    return short_name(value) if file_of(value) else value


def file_of(reference: str) -> Path | None:
    """Return the file that a reference names, if it names one."""
    source = split(reference)[0]
    return Path(source).expanduser() if source.endswith(".py") else None


def module_of(reference: str) -> str | None:
    """Return the module that a reference names, if it names one."""
    source, name = split(reference)
    return source if name and not source.endswith(".py") else None


def is_code(reference: str) -> bool:
    """Say whether a reference names a file or a module, and is not a plain name or id."""
    return bool(file_of(reference) or module_of(reference))


def relocated(reference: str, move: Callable[[Path], Path | str]) -> str:
    """Apply `move` to the path of the file that a reference names."""
    file, name = file_of(reference), split(reference)[1]
    return reference if file is None else f"{move(file)}{':' * bool(name)}{name}"


def nearest(path: Path) -> str:
    """Suggest a name for the first part of a path that does not exist."""
    missing = next((p for p in reversed([path, *path.parents]) if not p.exists()), path)
    beside = missing.parent.glob(f"*{missing.suffix}")
    return suggestion(missing.name, (each.name for each in beside))


def require_file(path: Path) -> None:
    """Refuse a missing file, and suggest the nearest name."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}.{nearest(path)}")


def load(source: str, again: bool = True) -> ModuleType:
    """Import a module or run a file. Unless `again` is true, an unchanged file runs only once."""
    if file := file_of(source):
        return run_file(file, again)
    if not all(part.isidentifier() for part in source.split(".")):
        raise UsageError(f"{source!r} is neither a file that ends in .py nor a module's name.")
    make_importable(source)
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"There is no module {source!r}. For a file, write {source}.py.") from None


def find(reference: str, again: bool = True) -> Any:
    """Load the file or module of a reference, and return the object that it names."""
    source, name = split(reference)
    module = load(source, again)
    if name and hasattr(module, name):
        return getattr(module, name)
    public = {key: value for key, value in vars(module).items() if not key.startswith("_")}
    own = [key for key in public if getattr(public[key], "__module__", None) == module.__name__]
    hint = suggestion(name, own) or suggestion(name, dir(module))
    hint = hint or f" It defines {', '.join(own) or 'no function or class'}."
    if not name:
        raise UsageError(f"Say what to take from the file, as in {source}:NAME.{hint}")
    raise UsageError(f"{source} has no {name!r}.{hint}")


def is_in(folder: Path, module: str) -> bool:
    """Say whether a module, or its package, lies directly in this folder."""
    top = folder / module.partition(".")[0]
    return top.name != "rlcore" and (top.is_dir() or top.with_suffix(".py").is_file())


def make_importable(module: str) -> None:
    """Note a module as the user's. If it is not installed, look for it in the current folder."""
    top = module.partition(".")[0]
    _users_modules.add(top)
    # An installed module wins, so a received folder can't put its own in that one's place.
    if is_in(Path.cwd(), top) and top not in sys.modules and not importlib.util.find_spec(top):
        add_to_path(Path.cwd())


def add_to_path(folder: Path, first: bool = False) -> None:
    """Let the modules in a user's folder be imported: before the installed ones, or after them."""
    _users_folders.add(folder)
    if first:
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    elif str(folder) not in sys.path:
        sys.path.append(str(folder))


def package_root(file: Path) -> Path:
    """Return the folder that holds a file's outermost package, or else the file's own folder."""
    folder = file.parent
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        folder = folder.parent
    return folder


def run_file(path: Path, again: bool = True) -> ModuleType:
    """Run a file as the module that `import` would make of it, after the packages that hold it."""
    require_file(path)
    if path.suffix != ".py":
        raise UsageError(f"{path} is not a Python file. Its name must end in .py.")
    path, source = path.resolve(), path.read_bytes()
    add_to_path(package_root(path), first=True)
    add_to_path(path.parent)  # As in a script, the file can import its neighbours.
    module = _module_of_file(_module_name(path), path, source, again)
    # A neighbour that imports it by its bare name gets this module, and not a second copy.
    if path.stem.isidentifier() and path.stem not in sys.modules:
        if getattr(importlib.util.find_spec(path.stem), "origin", None) == str(path):
            sys.modules[path.stem] = module
    return module


def _module_of_file(name: str, path: Path, source: bytes, again: bool) -> ModuleType:
    if (there := sys.modules.get(name)) and getattr(there, "__file__", None) == str(path):
        # If other code has imported it, a second copy would have classes of its own.
        if there not in _run_from or (not again and _run_from[there] == source):
            return there
    for stale in [each for each in sys.modules if each.startswith(f"{name}.")]:
        del sys.modules[stale]
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _run_from[module] = None
    _running.append(path)
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    except ImportError as error:
        if "no known parent package" not in str(error):
            raise
        raise UsageError(
            f"{path.name} has a relative import, so it must be in a package. Put an __init__.py "
            f"beside it, or name it as a module, such as {path.parent.name}.{path.stem}:NAME."
        ) from error
    finally:
        _running.pop()
    _run_from[module] = source
    if "." in name:
        setattr(sys.modules[name.rpartition(".")[0]], name.rpartition(".")[2], module)
    return module


def _module_name(file: Path) -> str:
    """Choose the name for a file's module. This runs the package that holds it, if one does."""
    root = package_root(file)
    place = file.parent if file.stem == "__init__" and file.parent != root else file.with_suffix("")
    name = place.name.replace(".", "_")
    if place.parent != root:
        return f"{run_file(place.with_name('__init__.py'), again=False).__name__}.{name}"
    there = sys.modules.get(name)
    is_free = there is None or there in _run_from or getattr(there, "__file__", None) == str(file)
    return name if is_free and place.name.isidentifier() else f"_rlcore_{name}"


def is_running_a_file() -> bool:
    """Say whether `run_file` is running the top level of a user's file."""
    return bool(_running)


def is_users(module: str, file: Path) -> bool:
    """Say whether the user has named this module's package, or a file that lies beside it."""
    top, depth = module.partition(".")[0], module.count(".") + (file.name == "__init__.py")
    is_beside = not _users_folders.isdisjoint(file.resolve().parents[depth : depth + 1])
    return top != "rlcore" and (top in _users_modules or is_beside)
