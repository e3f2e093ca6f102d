"""The checks that compare values, and the helpers with which every check words its reason.

A check returns a list that holds its reason if it fails, and is empty otherwise. The thresholds
were set on the plants in benchmarks/plants/tuning.py. Those on values are shares of `Starts.scale`.
"""

import numpy as np

from rlcore.data.dataset import Dataset
from rlcore.offline.evidence.rollouts import Starts

FAR_SHARE, UNSETTLED, DISAGREEMENT, WIDTH = 0.25, 0.3, 0.25, 0.5
MISJUDGED = {"The learned model": 0.1, "FQE": 0.25}
UNCONVERGED = "fit has not converged"


def unless(passes: object, reason: str) -> list[str]:
    """A check's result. Conditions say when a check passes, so that a NaN fails it."""
    return [] if passes else [reason]


def state_name(data: Dataset, entry: int) -> str:
    """An entry of the state, as a reason names it."""
    return repr(data.state_names[entry]) if data.state_names else f"state {entry}"


def action_name(data: Dataset, entry: int) -> str:
    """An entry of the action, as a reason names it."""
    return repr(data.action_names[entry]) if data.action_names else f"action {entry}"


def far_actions(share: float) -> list[str]:
    """Fails if the policy often acts unlike the log in logged states."""
    return unless(
        share <= FAR_SHARE,
        f"In {share:.0%} of the logged states the policy's action is far from those logged in "
        "similar states. Keep the policy closer to the data, or log more varied actions.",
    )


def unsettled(fitted: float, solved: float, scale: float) -> list[str]:
    """Fails if FQE's networks are far from the fixed point that they are heading for."""
    return unless(
        abs(fitted - solved) <= UNSETTLED * max(scale, abs(solved)),
        f"FQE's {UNCONVERGED}: its networks give {fitted:.4g}, and are heading for "
        f"{solved:.4g}. Give it more steps.",
    )


def misjudged(who: str, gaps: np.ndarray, starts: Starts) -> list[str]:
    """Fails if an estimator's values for the clone miss the logged returns by `gaps` too large."""
    if not len(gaps):
        return []
    luck = 2.5 * float(gaps.std()) / np.sqrt(max(len(gaps) - 1, 1))
    return unless(
        abs(gaps.mean()) <= MISJUDGED[who] * starts.scale + min(luck, 0.5 * starts.scale),
        f"{who} misjudges a clone of the logged behaviour by {gaps.mean():+.4g}, where the log "
        f"earned {starts.returns.mean():.4g}. Load the log with exogenous=[...] for columns that "
        "actions don't move, such as a set point, with history= for dead time, and with any "
        "column that the state lacks.",
    )


def vague(low: float, high: float, scale: float) -> list[str]:
    """Fails if the interval is too wide to be of use."""
    return unless(
        high - low <= WIDTH * scale,
        f"The log leaves the value wide open, from {low:.4g} to {high:.4g}. Log more data.",
    )
