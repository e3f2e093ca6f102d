"""Reading a command's arguments."""

from __future__ import annotations

import argparse
import contextlib
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from rlcore._base.checks import UsageError, suggestion
from rlcore.data.validation import SEQUENCES, options_of
from rlcore.experiments.cli import COMMANDS
from rlcore.experiments.recipes import keywords, values
from rlcore.experiments.recipes.settings import ADDED, REQUIRED

if TYPE_CHECKING:
    from rlcore.experiments.runs.recipe import Recipe

_SETTING = "setting:"
_SWITCHES = {
    "trust": "run the code that a folder or dataset names, even if someone else made it",
    "inexact": "resume even if some of the run's state could not be saved",
}


class Parser(argparse.ArgumentParser):
    """Takes dashes or underscores, suggests the flag that was meant, and raises `UsageError`."""

    def __init__(self, command: str, usage: str) -> None:
        super().__init__(
            f"rlcore {command}", f"%(prog)s {usage}", COMMANDS[command], allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def count(self, flag: str, minimum: int, help: str, default: int | None = None) -> None:
        """Add an option that takes a whole number."""

        def read(written: str) -> int:
            with contextlib.suppress(ValueError):
                if (number := values.whole(written)) >= minimum:
                    return number
            wanted = f"needs a whole number of at least {minimum}, got {written.strip()!r}"
            raise argparse.ArgumentTypeError(wanted)

        help += f" (default: {default})" * (default is not None)
        self.add_argument(flag, type=read, default=default, metavar="N", help=help)

    def switch(self, name: str) -> None:
        """Add `--trust` or `--inexact`."""
        self.add_argument(f"--{name}", action="store_true", help=_SWITCHES[name])

    def stored_run(self, help: str = "a run folder") -> None:
        """Add what names a stored run: its folder, and those of its files that have moved."""
        self.add_argument("folder", type=Path, metavar="DIR", help=help)
        for part, arity in ("recipe", None), ("env", None), ("wrapper", "+"):
            moved = f"where the run's {part} is now, if it has moved"
            self.add_argument(f"--{part}", nargs=arity, metavar="FILE.py:NAME", help=moved)
        self.switch("trust")

    def env_extras(self, names: Collection[str] = ("env_kwargs", "wrapper")) -> None:
        """Add the flags for an env's keywords and wrappers, or those of them that are named."""
        for name, form in ("env_kwargs", "KEY=VALUE"), ("wrapper", "FILE.py:NAME"):
            if name in names:
                flag, help = ADDED[name].flag, ADDED[name].help
                self.add_argument(flag, nargs="+", action="extend", metavar=form, help=help)

    def read(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parse `argv`."""
        words: list[str] = []
        for word in argv:
            if word.startswith("--") and word != "--":
                flag, equals, value = word.partition("=")
                flag = flag.replace("_", "-")
                if flag not in (known := self._option_string_actions):
                    hint = suggestion(flag, known) or " --help shows them all."
                    raise UsageError(f"There is no option {flag}.{hint}")
                word = flag + equals + value
            elif re.match(r"-(\.?\d|inf)", word):
                word = f" {word}"  # argparse would take -1e3 for a flag.
            words.append(word)
        return self.parse_args(words)

    def read_with_recipe(
        self, argv: Sequence[str], switches: Sequence[str] = ()
    ) -> tuple[Recipe, dict[str, Any], argparse.Namespace]:
        """Parse `RECIPE [flags]`: the recipe, the settings that flags gave, and the options.

        The options hold what `--config` gave too, and their `file` has its settings and grid.
        """
        from rlcore.experiments.cli import config_file
        from rlcore.experiments.runs.recipe import Recipe

        self.count("--threads", 1, "torch's threads", 1)
        self.count("--test-episodes", 0, "unseen episodes that score the final and kept agents", 20)
        self.count("--checkpoint-every", 0, "steps between checkpoints; 0 for none", 10_000)
        self.epilog = (
            "RECIPE is a name from `rlcore list`, or my_file.py:function. "
            f"`{self.prog} RECIPE --help` shows its settings."
        )
        if not argv or argv[0].startswith("-"):
            if {"-h", "--help"} & {*argv}:
                self._add_unless_among((), switches)
                self.parse_args(["--help"])
            raise UsageError(f"Name the recipe first, as in `{self.prog} dqn-cartpole`.")
        recipe = Recipe(argv[0])
        self._add_unless_among([*recipe.settings, *ADDED.keys() - recipe.added], switches)
        own = {action.dest for action in self._actions} - {"help", "config", *ADDED, *switches}
        self._add_settings(recipe)
        options, file = self.read(argv[1:]), config_file.ConfigFile()
        if options.config is not None:
            file = config_file.read(options.config.expanduser(), recipe, own)
            try:
                options = self.read([*file.words, *argv[1:]])  # The last value counts.
            except UsageError as error:
                raise UsageError(f"{options.config}: {error}") from None
        options.file = file
        given: dict[str, Any] = {
            key.removeprefix(_SETTING): (",".join(v) if isinstance(v, list) else v).strip()
            for key, v in vars(options).items()
            if key.startswith(_SETTING) and v is not None
        }
        given |= keywords.from_words(options.env_kwargs or [])
        if options.wrapper:
            given["wrapper"] = [] if options.wrapper in (["none"], ["[]"]) else options.wrapper
        if options.init_from is not None:
            given["init_from"] = options.init_from
        return recipe, given, options

    def _add_unless_among(self, taken: Collection[str], switches: Sequence[str]) -> None:
        """Add the flags that give way to a recipe's own settings."""
        self.set_defaults(**dict.fromkeys([*ADDED, "config", "track", *switches]))
        for name in switches:
            if name not in taken:
                self.switch(name)
        self.env_extras([name for name in ADDED if name not in taken])
        flags: dict[str, dict[str, Any]] = {
            "init_from": {"metavar": "DIR", "help": ADDED["init_from"].help},
            "config": {
                "metavar": "FILE.toml",
                "type": Path,
                "help": "values for any of these flags",
            },
            "track": {"choices": ("wandb", "mlflow"), "help": "log to this tracker too"},
        }
        for name, form in flags.items():
            if name not in taken:
                self.add_argument("--" + name.replace("_", "-"), **form)

    def _add_settings(self, recipe: Recipe) -> None:
        self.description, self.epilog = recipe.description.replace("%(", "% ("), None
        group = self.add_argument_group(f"settings of {recipe.name}".replace("%", "%%"))
        taken = {*self._option_string_actions, *(each.flag for each in recipe.settings.values())}
        for name, setting in recipe.settings.items():
            if setting.flag in self._option_string_actions:
                raise UsageError(
                    f"{recipe.name} has a setting {name!r}, but {setting.flag} is an option of "
                    f"`{self.prog}` itself. Rename the setting."
                )
            shown = f"default: {values.text(values.plain(setting.default))}"
            help = f"{setting.help} ({'required' if setting.default is REQUIRED else shown})"
            flag = group.add_argument(setting.flag, dest=_SETTING + name)
            flag.metavar, flag.help = values.placeholder(setting.kind), help.replace("%", "%%")
            origins = {option.origin for option in options_of(setting.kind)}
            if bool in origins:
                flag.nargs, flag.const = "?", "true"
                if (opposite := f"--no-{setting.flag[2:]}") not in taken:
                    off = group.add_argument(opposite, action="store_const", const="false")
                    off.dest, off.help = flag.dest, argparse.SUPPRESS
            if not origins.isdisjoint(SEQUENCES):
                flag.nargs = "+"
            if "SCHEDULE" in flag.metavar:
                self.epilog = f"A SCHEDULE is written as {values.SCHEDULES}."
