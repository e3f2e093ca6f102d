"""The stages of a run, and the check that a class's stage methods are spelt right."""

from __future__ import annotations

import difflib
import inspect
import re
import types
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, ClassVar

from rlcore._base import checks
from rlcore._base.checks import UsageTypeError


class AbstractStage:
    """A point in the loop. `method` names the hook method that handles it.

    A stage equals its class, so `stage == PostActStage` works as `isinstance` does.
    """

    method: ClassVar[str]

    def __eq__(self, other: object) -> bool:
        return other is type(self) or type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class PreExperimentStage(AbstractStage):
    """Once, before the first reset."""

    method = "pre_experiment"


class PreEpisodeStage(AbstractStage):
    """After each reset."""

    method = "pre_episode"


class PreActStage(AbstractStage):
    """Between choosing an action and taking it."""

    method = "pre_act"


class PostActStage(AbstractStage):
    """After each step."""

    method = "post_act"


class PostEpisodeStage(AbstractStage):
    """When an episode has ended, with its final state still in place."""

    method = "post_episode"


class PostExperimentStage(AbstractStage):
    """Once, when the run stops or fails."""

    method = "post_experiment"


STAGES: dict[str, AbstractStage] = {cls.method: cls() for cls in AbstractStage.__subclasses__()}
STEP_STAGES = frozenset({"plan", "pre_act", "post_act"})
EPISODE_STAGES = frozenset({"pre_episode", "post_episode"})

_WHEN = {"before": "pre", "start": "pre", "begin": "pre", "after": "post", "end": "post"}
_WHAT = {"step": "act", "action": "act", "training": "experiment", "run": "experiment"}


def overrides(part: object, base: type, name: str) -> bool:
    """Whether `part` has its own version of `base`'s method."""
    return name in vars(part) or getattr(type(part), name) is not getattr(base, name)


def check_methods(part: object, base: type, lead: Sequence[str]) -> None:
    """Refuse near-miss method names and wrong parameters. `lead` are those before `env`."""
    cls: type = type(part)
    for name, meant in _near_misses(cls, tuple(lead)):
        if not overrides(part, base, meant):
            parameters = ", ".join(["self", *stage_parameters(meant, lead)])
            raise UsageTypeError(
                f"{type(part).__name__}.{name} would never be called. Rename it: "
                f"`def {meant}({parameters})`. If it is a helper, give it another name."
            )
    for name in STAGES:
        if overrides(part, base, name):
            label = f"{type(part).__name__}.{name}"
            if inspect.isgeneratorfunction(getattr(part, name)):
                raise UsageTypeError(f"{label} has a yield, so it would never run. Take that out.")
            check_parameters(getattr(part, name), label, stage_parameters(name, lead))


@cache
def stages_taken_by(call: Callable[..., object]) -> frozenset[str]:
    """The stages that a hook's `__call__` is annotated with, or all if it names none."""
    parameters = list(inspect.signature(call).parameters.values())[1:2]
    written = " ".join(str(parameter.annotation) for parameter in parameters)
    words = re.findall(r"\w+", written)  # As text, an annotation need not be importable.
    named = {name for name, stage in STAGES.items() if type(stage).__name__ in words}
    return frozenset(STAGES if not named or AbstractStage.__name__ in words else named)


def stage_parameters(name: str, lead: Sequence[str]) -> list[str]:
    """The parameters of a stage method, less `self`."""
    return [*lead, "env", *(["action"] if name == "pre_act" else [])]


def check_parameters(function: Callable[..., Any], label: str, wanted: Sequence[str]) -> None:
    """Refuse a function that can't be called with `wanted`, or has them in another order."""
    try:
        signature = _signature_of(function)
    except ValueError:  # Some functions written in C have none.
        return
    except TypeError:
        raise UsageTypeError(
            f"{label} must be a method, but the attribute {function!r} hides it. Keep that under "
            "another name."
        ) from None
    if inspect.iscoroutinefunction(function):
        raise UsageTypeError(f"{label} is async, so it would never run. Write it with a plain def.")
    names = list(signature.parameters)[: len(wanted)]
    try:
        signature.bind(*wanted)
        fits = names == list(wanted) or set(names) != set(wanted)
    except TypeError:
        fits = False
    if not fits:
        raise UsageTypeError(
            f"{label} takes ({', '.join(signature.parameters)}), but is called with "
            f"({', '.join(wanted)}). Give it those parameters."
        )


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    is_method = inspect.ismethod(function) and inspect.isfunction(function.__func__)
    return _method_signature(function.__func__) if is_method else inspect.signature(function)  # type: ignore[attr-defined]


@lru_cache(maxsize=256)  # Each nested evaluation checks some twenty methods.
def _method_signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(types.MethodType(function, object))


def check_optional(function: Callable[..., object], label: str, wanted: Sequence[str]) -> None:
    """Refuse what is not a function of either `wanted` or nothing."""
    checks.function(label, function, f"of ({', '.join(wanted)}) or of nothing")
    if needs_arguments(function):
        check_parameters(function, label, wanted)


def call_with_optional(function: Callable[..., Any], *args: object) -> Any:
    """Call a function that takes either `args` or nothing."""
    return function(*args) if needs_arguments(function) else function()


def needs_arguments(function: Callable[..., Any]) -> bool:
    """Whether `function` can't be called with no arguments."""
    try:
        inspect.signature(function).bind()
    except ValueError:  # Some functions written in C have no signature.
        return False
    except TypeError:
        return True
    return False


@cache
def _near_misses(cls: type, lead: tuple[str, ...]) -> list[tuple[str, str]]:
    """The methods that were surely meant as stages, each with the stage's name."""
    names = [n for n in dir(cls) if n not in STAGES and inspect.isfunction(getattr(cls, n, None))]
    public = (name for name in names if not name.startswith("_") or name.startswith("_on_"))
    found = []
    for name in public:
        if (meant := _stage_named_like(name)) is None:
            continue
        is_misspelt = difflib.get_close_matches(name, [meant], n=1, cutoff=0.8)
        is_callback = name.lstrip("_").startswith("on")
        parameters = list(inspect.signature(getattr(cls, name)).parameters)[1:]
        if is_misspelt or is_callback or parameters == stage_parameters(meant, lead):
            found.append((name, meant))
    return found


def _stage_named_like(name: str) -> str | None:
    """The stage that a name such as `on_episode_end` or `afterStep` stands for, if any."""
    words = re.findall("[a-z]+", re.sub("([A-Z])", r"_\1", name).lower())
    if words in (["on", "step"], ["on", "episode"]):
        words = ["post", words[1]]
    words = [_WHEN.get(w, _WHAT.get(w, w)) for w in words if w not in ("on", "stage")]
    words.sort(key=lambda word: word not in ("pre", "post"))
    near = difflib.get_close_matches("_".join(words), STAGES, n=1, cutoff=0.88)
    return near[0] if near else None
