"""When the chances of a pipeline's actions can be known."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rlcore._base import seeds
from rlcore._base.checks import UsageError, name_of
from rlcore._persist import state as states
from rlcore._persist import values
from rlcore.core.context import Run
from rlcore.envs.base import ExperienceSource
from rlcore.learning import AbstractLearner
from rlcore.pipes.base import AgentHead, steps_of
from rlcore.pipes.runners import NumpyConverter
from rlcore.pipes.selectors import ExplorerSelector, selector_before
from rlcore.policies import AbstractExplorer
from rlcore.policies.chances import is_outdone

_SHARED = AbstractLearner, ExperienceSource, Run
_FIX = "Subclass PipelinePolicy and define prob(env)."


def deciding_selector(head: AgentHead, greedy: bool) -> ExplorerSelector | None:
    """The selector whose chances are the pipeline's, if it has one that explores."""
    if (selector := selector_before(head)) is None:
        return None
    after = steps_of(head.source)[len(steps_of(selector)) :]
    changing = [step for step in after if type(step) is not NumpyConverter]
    if type(selector).__iter__ is not ExplorerSelector.__iter__:
        changing.append(selector)
    explorer = selector.explorer
    if greedy or type(explorer).explore is AbstractExplorer.explore:
        return None
    if changing:
        raise UsageError(
            f"prob can't tell what {name_of(changing[0])} makes of each action that "
            f"{name_of(selector)} may draw. {_FIX}"
        )
    if is_outdone(explorer, "probabilities", "explore"):
        raise UsageError(
            f"prob needs the chances of {name_of(explorer)}.explore. Define `def "
            "probabilities(self, outputs, mask, step)` beside it."
        )
    return selector


@contextlib.contextmanager
def refusing_draws(head: AgentHead) -> Iterator[None]:
    """Refuse a block in which a step draws random numbers, whose chances nothing says."""
    for step in steps_of(head):
        getattr(step, "rng", None)  # It is made on first use, which is no draw.
    with seeds.globals_kept():
        before = _generators(head)
        yield
        after = _generators(head)
    for name in after:
        if not states.equal(before.get(name), after[name]):
            raise UsageError(f"prob can't know the chances of draws from {name[1]}. {_FIX}")


def _generators(head: AgentHead) -> dict[tuple[int, str], object]:
    def is_copied(place: values.Place) -> bool:
        return values.is_data(place) and not isinstance(place.value, _SHARED)

    found = (place for place in values.walk(head, is_copied) if place.kind is values.Kind.GENERATOR)
    own = {(id(place.value), place.name): states.capture(place.value) for place in found}
    return own | {(0, "a global generator"): seeds.global_state()}
