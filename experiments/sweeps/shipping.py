"""Packs users' code and run folders, for Ray workers that share no disk with the sweep."""

import ast
import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from rlcore._base import sources
from rlcore._base.files import write_bytes
from rlcore.experiments.runs import folder
from rlcore.experiments.runs.recipe import Recipe
from rlcore.experiments.sweeps.trial import Trial

Files = dict[str, bytes]


def sent_name(path: Path) -> Path:
    """Return where a file goes within the worker's scratch folder: its path without the root."""
    return path.relative_to(path.anchor)


def files_for(recipe: Recipe, trial: Trial) -> dict[str, Path]:
    """Find the code that a trial imports and the agent that it starts from, by `sent_name`."""
    config, found = trial.config, set[Path]()
    references = itertools.chain([config.recipe], *recipe.env_code(config.settings).values())
    roots = {Path(config.modules_in)} if config.modules_in else set()
    waiting = list(filter(None, map(sources.file_of, references)))
    roots |= {root for file in waiting for root in (file.parent, sources.package_root(file))}
    for module in filter(None, map(sources.module_of, config.named_code())):
        waiting += (file for root in roots for file in _files_of(module, root))
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            packages = file.parents[: file.parents.index(sources.package_root(file))]
            waiting += [package / "__init__.py" for package in packages]
            waiting += _imported_by(file, roots)
    files = {sent_name(file).as_posix(): file for file in sorted(found)}
    if source := recipe.init_from(config.settings):
        files[sent_name(Path(source)).as_posix()] = folder.starting_file(source, trial.out)
    return files


def _imported_by(file: Path, roots: set[Path]) -> Iterator[Path]:
    """Find the user's files that a file imports, in its functions too.

    Text counts if it is an entry point such as "envs.maze:Maze", or is given to `import_module`.
    """
    with contextlib.suppress(SyntaxError):  # If the trial does import it, it reports the error.
        for node in ast.walk(ast.parse(file.read_bytes())):
            places = roots
            match node:
                case ast.Import(names):
                    modules = [each.name for each in names]
                case ast.ImportFrom(module, names, level):
                    modules = [f"{module or ''}.{each.name}" for each in names]
                    places = set(file.parents[level - 1 : level]) if level else roots
                case ast.Constant(str(text)) if re.fullmatch(r"[\w.]+:[\w./-]+", text):
                    modules = [text.partition(":")[0]]
                case ast.Call(func, [ast.Constant(str(text))]) if "import" in ast.unparse(func):
                    modules = [text]
                case _:
                    continue
            yield from (f for name in modules for place in places for f in _files_of(name, place))


def _files_of(module: str, root: Path) -> Iterator[Path]:
    """Find the files under `root` that importing a module runs. rlcore's own are never sent."""
    for part in [] if module.split(".")[0] == "rlcore" else filter(None, module.split(".")):
        root = root / part
        yield from filter(os.path.isfile, [root / "__init__.py", root.with_name(f"{root.name}.py")])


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
