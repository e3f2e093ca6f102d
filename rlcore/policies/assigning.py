"""Makes a setting's name, on an agent, its policy or its learner, mean that setting."""

from __future__ import annotations

import difflib
import inspect
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._base.other_names import OUR_NAMES, hint_for
from rlcore._persist.names import is_ours
from rlcore.data.schedules import SCHEDULES, is_over
from rlcore.policies.settings import Settings, differences, names_of

# These are settings of some algorithms, so on the others they are surely meant as settings too.
_COMMON = {"ent_coef", "entropy_coef", "vf_coef", "clip_range", "n_epochs", "gae_lambda", "tau"}
_COMMON |= {"batch_size", "buffer_size", "learning_starts", "train_freq", "action_noise"}


class HasSettings:
    """The base of agents, policies and learners, whose attributes include the learner's settings.

    Reading one gives its value now, also for a schedule. Assigning one changes it for every part.
    """

    def _learner_now(self) -> Any:
        """The learner, or None if there is none yet."""
        return vars(self).get("learner")

    def _settings_now(self) -> Settings | None:
        """The settings, or None if there are none yet."""
        learner = self._learner_now()
        settings = vars(learner).get("settings") if isinstance(learner, HasSettings) else None
        return settings if isinstance(settings, Settings) else None

    def _assign_settings(self, changes: Mapping[str, Any]) -> None:
        """Change some settings, or raise and change none."""
        self._learner_now()._assign_settings(changes)

    def __setattr__(self, name: str, value: object) -> None:
        is_ordinary = name[0] == "_" or (name in self.__dict__ and name != "settings")
        if is_ordinary or (settings := self._settings_now()) is None:
            return super().__setattr__(name, value)
        known = names_of(type(settings))
        if name == "settings" and isinstance(value, Settings):
            changes = differences(settings, value)
            for unknown in changes.keys() - known:
                raise unknown_setting(name_of(self), unknown, known)
        elif name in known:
            changes = {name: value}
        else:
            if is_ours(type(self)) and not hasattr(self, name):  # A subclass may use any name.
                self._refuse_misspelling(name)
            return super().__setattr__(name, value)
        self._assign_settings(changes)
        if name == "settings" and "learning_rate" in changes:
            # A rate that is assigned by itself leaves `settings.learning_rate` as it was.
            settings._assign_settings({"learning_rate": changes["learning_rate"]})
        warn_if_over(settings, changes, getattr(self._learner_now(), "steps", 0), stacklevel=3)

    if not TYPE_CHECKING:  # So that a type checker finds a misspelling.

        def __getattr__(self, name: str) -> object:
            settings = None if name[0] == "_" or hasattr(type(self), name) else self._settings_now()
            if settings is not None and name == "settings":
                return settings
            # `learner` is the policy's learner, and never the setting that names its class.
            if settings is None or name == "learner" or name not in names_of(type(settings)):
                return getattr(super(), "__getattr__", super().__getattribute__)(name)
            learner, value = self._learner_now(), getattr(settings, name)
            if name == "learning_rate" and hasattr(type(learner), name):
                return learner.learning_rate
            return value(getattr(learner, "steps", 0)) if isinstance(value, SCHEDULES) else value

    def _setting_names(self) -> Collection[str]:
        return () if (settings := self._settings_now()) is None else names_of(type(settings))

    def _refuse_misspelling(self, name: str) -> None:
        """Refuse a name that is nearly a setting's, or is that of another library's setting."""
        known = self._setting_names()
        is_foreign = name in _COMMON or (name in OUR_NAMES and name != "verbose")
        is_anagram = any(sorted(other) == sorted(name) for other in known)
        is_near = bool(difflib.get_close_matches(name.lower(), known, cutoff=0.82))
        if known and (is_foreign or is_anagram or is_near):
            raise unknown_setting(name_of(self), name, known)

    def _claim_setting_names(self, early: Iterable[str]) -> None:
        """Make sure that no attribute of a subclass hides a setting.

        Args:
            early: The attributes that its constructor set before there were settings to assign.
        """
        names = self._setting_names()
        for name in names:
            if not hasattr(inspect.getattr_static(type(self), name, property()), "__get__"):
                raise UsageError(
                    f"The class attribute {name_of(self)}.{name} would hide the setting of that "
                    f"name. Pass {name}= when you build the agent, or rename the attribute."
                )
        for name in [name for name in early if name in names]:
            setattr(self, name, vars(self).pop(name))


def unknown_setting(owner: str, name: str, known: Collection[str]) -> UsageTypeError:
    """The error for a name that is no setting of `owner`."""
    hint = hint_for(name, known, in_python=True)
    return UsageTypeError(f"{owner} has no setting {name!r}.{hint}")


def warn_if_over(
    settings: Settings, changes: Mapping[str, Any], steps: int, stacklevel: int
) -> None:
    """Warn of a new schedule that has only its last value left after the agent's `steps` steps."""
    for name, rate in changes.items():
        if name in ("exploration_initial_eps", "exploration_steps"):
            rate = getattr(settings, "exploration_schedule", None)
        if is_over(rate, steps):
            warnings.warn(
                f"Schedules go by all the agent's steps, and it has taken {steps:,}. So {name}, "
                f"with {rate}, is over already and stays at {rate(steps):g}. Count those steps "
                "in, or give a number.",
                stacklevel=stacklevel,
            )
