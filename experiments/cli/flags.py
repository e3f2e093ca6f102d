"""Reads a command's arguments. Its options are a dataclass's fields, as a recipe's settings are."""

import argparse
import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn, Self, dataclass_transform

from rlcore._base.checks import UsageError
from rlcore._base.other_names import hint_for
from rlcore.data.validation import SEQUENCES, Between, Count, options_of
from rlcore.experiments.cli import COMMANDS
from rlcore.experiments.recipes import values
from rlcore.experiments.recipes.settings import REQUIRED, Setting, settings_of

Natural = Annotated[int, Between(0)]
Words = tuple[str, ...]
_TURNS_OFF: dict[str, Any] = {"action": "store_const", "const": "false", "help": argparse.SUPPRESS}


def option(metavar: str, default: Any = REQUIRED, **how: object) -> Any:
    """Declare a field with its placeholder in `--help`, and any other arguments for argparse."""
    return dataclasses.field(default=default, metadata={"argparse": {"metavar": metavar, **how}})


@dataclass_transform(kw_only_default=True)
class Command:
    """The base of the commands, which are dataclasses.

    A field with no default is a positional argument, and the string under a field is its help. What
    follows the first paragraph of a subclass's docstring ends the command's help.
    """

    on_unknown_option = ""  # More advice for the error. It has no annotation, so it is no field.

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, kw_only=True)

    @classmethod
    def read(cls, name: str, argv: Sequence[str]) -> Self:
        """Make the command from its arguments."""
        parser = Parser(name, cls)
        return cls(**parser.checked(parser.read(argv)))

    def main(self) -> int | None:
        """Carry out the command, and return its exit status if that is not 0."""
        raise NotImplementedError


class MayTrust(Command):
    """A command that may meet someone else's code."""

    trust: bool = False
    """Run the code that a folder or a dataset names, even if someone else made it."""


class UsesThreads(MayTrust):
    """A command that trains."""

    threads: Count = 1
    """How many threads torch uses. More of them help only large networks, and may change the last
    digits of the results."""


class Parser(argparse.ArgumentParser):
    """Takes dashes or underscores, suggests the flag that was meant, and raises `UsageError`."""

    def __init__(self, name: str, command: type[Command]) -> None:
        super().__init__(f"rlcore {name}", add_help=False, conflict_handler="resolve")
        self.description, self.argument_default = COMMANDS[name][1], argparse.SUPPRESS
        self._advice = command.on_unknown_option
        self.epilog = (inspect.getdoc(command) or "").partition("\n\n")[2]
        self.add_argument("-h", "--help", action="help", help="Show this help.")
        self.options = {each.name: each for each in settings_of(command)}
        for each in self.options.values():
            self._add_option(each)
        forms, positionals = {"+": "{}...", "*": "[{}...]"}, self._get_positional_actions()
        shown = [forms.get(str(each.nargs), "{}").format(each.metavar) for each in positionals]
        self.usage = " ".join([self.prog, *shown, "[options]"])

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def _add_option(self, each: Setting) -> None:
        how: dict[str, Any] = {"action": "store_true"}
        if _origins(each) & {*SEQUENCES}:
            how = {"nargs": "+", "action": "extend"}
        elif each.kind is not bool:
            how = {"metavar": values.placeholder(each.kind).removesuffix("|none")}
        has_default = each.default not in (REQUIRED, None, ()) and each.default is not False
        how |= {"help": _help(each, has_default), **each.metadata.get("argparse", {})}
        self.add_argument(each.name if each.default is REQUIRED else each.flag, **how)

    def add_settings(self, title: str, settings: Mapping[str, Setting]) -> None:
        """Add a recipe's settings. One with the flag of an option takes that option's place."""
        group = self.add_argument_group(title.replace("%", "%%"))
        for name, setting in settings.items():
            self.options.pop(name, None)
            if (metavar := values.placeholder(setting.kind)) == "none":
                continue  # Its other values are code.
            flag = group.add_argument(setting.flag, dest=name, help=_help(setting, True))
            flag.metavar = metavar
            if bool in _origins(setting):
                flag.nargs, flag.const = "?", "true"
                if f"no_{name}" not in settings:
                    group.add_argument(f"--no-{setting.flag[2:]}", dest=name, **_TURNS_OFF)
            if _origins(setting) & {*SEQUENCES}:
                flag.nargs = "*" if bool in _origins(setting) else "+"
            if "SCHEDULE" in metavar:
                self.epilog = f"A SCHEDULE is written as {values.SCHEDULES}."

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        """Return the text that was given for each option and setting."""
        words: list[str] = []
        for word in argv:
            if word.startswith("--") and word != "--":
                flag, equals, value = word.partition("=")
                if (flag := flag.replace("_", "-")) not in (known := self._option_string_actions):
                    hint = hint_for(flag, known) or " --help shows them all."
                    raise UsageError(f"There is no option {flag}.{hint}{self._advice}")
                word = flag + equals + value
            elif re.match(r"-(\.?\d|inf)", word):
                word = f" {word}"  # argparse would take -1e3 for a flag.
            words.append(word)
        given = vars(self.parse_intermixed_args(words))
        for name, value in given.items():
            if isinstance(value, list) and name not in self.options:
                given[name] = ",".join(value or ["true"])  # A bare flag is on.
        return {name: v.strip() if isinstance(v, str) else v for name, v in given.items()}

    def checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Turn the text of the command's own options into their values."""
        unset = {name: () for name, each in self.options.items() if each.default is REQUIRED}
        return unset | {n: each.read(given[n]) for n, each in self.options.items() if n in given}


def page_file(path: Path) -> Path:
    """Check the name of an HTML page that a command is to write."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"The page's name must end in .html, got {path}.")
    return path


def _origins(setting: Setting) -> set[object]:
    return {member.origin for member in options_of(setting.kind)}


def _help(setting: Setting, shows_default: bool) -> str:
    default = f"The default is {values.text(values.plain(setting.default))}."
    ending = "It is required." if setting.default is REQUIRED else default
    return f"{setting.help} {ending * shows_default}".strip().replace("%", "%%")
