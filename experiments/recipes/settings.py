"""The settings of a recipe, read from its config dataclass."""

import ast
import dataclasses
import inspect
import itertools
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlcore._base.checks import UsageError
from rlcore.data.validation import default_of, field_types
from rlcore.experiments.recipes import keywords, values

REQUIRED: object = dataclasses.MISSING


@dataclasses.dataclass(frozen=True)
class Setting:
    """A field that can be written as text. Fields of a nested dataclass have dotted names."""

    name: str
    kind: object
    default: object
    help: str = ""
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def read(self, value: object) -> object:
        """Turn text, JSON or a Python value into the value that the recipe gets."""
        if self.default is not REQUIRED and repr(values.plain(self.default)) == repr(value):
            return self.default
        return values.convert(self.kind, value, self.flag)


class Keyword(Setting):
    """One of the env's keywords. It stays in its JSON form until the env is made."""

    def read(self, value: object) -> object:
        return keywords.plain(keywords.read(value))


ADDED = {
    "env_kwargs": Setting("env_kwargs", list[str], []),
    "wrapper": Setting("wrapper", list[str], []),
    "init_from": Setting("init_from", Path | None, None),
}
"""What the command line adds to any recipe that has no setting of the same name."""


def is_added(name: str) -> bool:
    """Say whether the command line adds this setting, so that it is stored only if given."""
    return name.partition(".")[0] in ADDED


def settings_of(config: type, prefix: str = "", defaults: object = REQUIRED) -> Iterator[Setting]:
    """Yield each setting of a dataclass, with the class's own before the inherited ones."""
    own = inspect.get_annotations(config)
    docs = _docstrings(config)
    for field in sorted(dataclasses.fields(config), key=lambda field: field.name not in own):
        if not field.init:
            continue
        name, kind = prefix + field.name, field_types(config)[field.name]
        default = default_of(field) if defaults is REQUIRED else getattr(defaults, field.name)
        is_code = field.metadata.get("code", False)
        if not is_code and values.placeholder(kind):
            help = field.metadata.get("help", docs.get(field.name, ""))
            yield Setting(name, kind, default, help, field.metadata)
        elif not is_code and isinstance(kind, type) and dataclasses.is_dataclass(kind):
            yield from settings_of(kind, f"{name}.", default)
        elif default is REQUIRED:
            raise UsageError(
                f"{config.__name__}.{field.name} can't be written on a command line, so it needs "
                "a default."
            )


def build(config: type, chosen: Mapping[str, Any], defaults: Any = REQUIRED) -> Any:
    """Make an instance of `config` with the chosen values, which have dotted names."""
    given = {}
    for field in dataclasses.fields(config):
        start = f"{field.name}."
        inner = {key.removeprefix(start): v for key, v in chosen.items() if key.startswith(start)}
        if field.name in chosen:
            given[field.name] = chosen[field.name]
        elif inner:
            default = default_of(field) if defaults is REQUIRED else getattr(defaults, field.name)
            given[field.name] = build(field_types(config)[field.name], inner, default)
    return config(**given) if defaults is REQUIRED else dataclasses.replace(defaults, **given)


def _docstrings(config: type) -> dict[str, str]:
    """Read the string under each field. A subclass that only changes a default keeps the text."""
    docs = {}
    for owner in reversed(config.__mro__[:-1]):
        try:
            definition = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
        except (OSError, TypeError, SyntaxError):
            continue
        for field, after in itertools.pairwise(getattr(definition, "body", [])):
            match field, after:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(doc))):
                    docs[name] = " ".join(doc.split())
    return docs
