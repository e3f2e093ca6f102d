"""The warning for a run in which an agent learned nothing."""

from __future__ import annotations

from typing import Any

from rlcore._base.checks import name_of
from rlcore.data.schedules import is_over
from rlcore.data.trajectories import Rollout, Trajectory


class NothingLearnedWarning(UserWarning):
    """Experience was collected, and then not learned from."""


def why_nothing_was_learned(agent: Any, began: int) -> str | None:
    """Why an `Agent` learned nothing in the run that began at its step `began`, or None."""
    learner, store = agent.policy.learner, agent.trajectory
    steps = getattr(learner, "steps", 0)
    # A run of a few steps is only a trial, so it gets no warning unless the rollout is long.
    is_long = isinstance(store, Rollout) and store.n_steps >= 512
    if steps - began < (10 if is_long else 64) or not hasattr(learner, "updates"):
        return None
    if learner.updates:
        rate = getattr(getattr(learner, "settings", None), "learning_rate", None)
        if not is_over(rate, began) or getattr(learner, "learning_rate", None) != 0:
            return None
        return (
            f"The whole run had a learning_rate of 0: {rate} goes by all the agent's steps, and it "
            f"had taken {began:,}. Set agent.learning_rate, or pass learn=False to only play."
        )
    if isinstance(store, Rollout):
        need = f"n_steps={store.n_steps:,} steps in each lane and seat"
    elif isinstance(store, Trajectory) and store.learning_starts > store.buffer.added:
        need = f"learning_starts={store.learning_starts:,} steps"
    elif isinstance(store, Trajectory):
        need = f"a multiple of train_freq={store.train_freq:,} steps"
    else:
        return None
    return (
        f"{name_of(agent)} learned nothing in its {steps:,} steps: its first update comes after "
        f"{need}. Run it for longer, or lower that; to only play, pass learn=False."
    )
