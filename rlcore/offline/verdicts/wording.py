"""What `assess` found, and the words for it in the terminal and on the page."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rlcore._base.escaping import printable
from rlcore.offline.evaluators import Estimate
from rlcore.offline.evidence.checks import UNCONVERGED
from rlcore.offline.verdicts.examples import Examples

LOG = "the log"
BETTER, SAME, WORSE, UNKNOWN = "better", "no clear difference", "worse", "can't tell"
_PROVISO = (
    "these results hold only if whoever chose the logged actions knew nothing that the log lacks, "
    "such as an unrecorded disturbance."
)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One policy's result.

    Attributes:
        by_model: Each estimator's own value, if it ran.
        traces: Its rollouts from the example starts, each (members, steps, columns): the readings,
            then the actions. NaN follows an episode's end.
    """

    estimate: Estimate
    by_model: float | None
    by_fqe: float
    traces: Sequence[np.ndarray] = ()


@dataclasses.dataclass(frozen=True)
class Findings:
    """Everything that a verdict shows.

    Attributes:
        log: The logged behaviour: what it earned, and the estimators' values for its clone.
        data: The dataset, in words.
        notes: What a value is, and what the estimators made of the log.
        is_randomized: Whether the estimates were checked against a record of random actions.
        can_fail: Whether an episode can end by `done`.
        foresight: As `Simulation.foresight`.
    """

    gamma: float
    log: Finding
    policies: Mapping[str, Finding]
    data: str
    notes: Sequence[str]
    is_randomized: bool
    can_fail: bool = False
    examples: Examples | None = None
    foresight: np.ndarray | None = None


def number(value: float | None) -> str:
    """A value, to the digits that a reader wants."""
    if value is None:
        return ""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value + 0:.4g}"


def standing(estimate: Estimate) -> str:
    """How a policy compares with the log."""
    if not estimate.trusted:
        return UNKNOWN
    if estimate.low > estimate.behaviour_value:
        return BETTER
    return WORSE if estimate.high < estimate.behaviour_value else SAME


def best_of(findings: Findings) -> str | None:
    """The policy with the highest `low`, among the trusted ones that beat the log."""
    first = ranked(findings)[0]
    return first if standing(findings.policies[first].estimate) == BETTER else None


def gain(estimate: Estimate) -> str:
    """The difference from the log's value, as a share of it unless that is near 0."""
    logged, more = estimate.behaviour_value, estimate.value - estimate.behaviour_value
    return f"{more / abs(logged):+.0%}" if abs(more) < 10 * abs(logged) else f"{more:+.4g}"


def headline(findings: Findings) -> tuple[str, str]:
    """What to do, in one sentence, and why."""
    advice, why = _advice(findings)
    return f"{advice}." if findings.is_randomized else f"{advice}; {_PROVISO}", why


def _advice(findings: Findings) -> tuple[str, str]:
    logged = number(findings.log.estimate.value)
    if (best := best_of(findings)) is not None:
        found = findings.policies[best].estimate
        return f"Try the policy {best!r}", (
            f"{best!r} passed every check, and should earn {number(found.value)} "
            f"({number(found.low)} to {number(found.high)}) against the log's {logged}. Start it "
            "under the plant's own safety limits."
        )
    unknown = [name for name, found in findings.policies.items() if not found.estimate.trusted]
    if len(unknown) == len(findings.policies):
        why = "The log can't tell."
        if all(UNCONVERGED in str(f.estimate.reasons) for f in findings.policies.values()):
            why = "The estimators need more training, so assess again with more steps."
        return "No policy is endorsed", f"{why} No policy passed the checks, so try none yet."
    why = f"The logged controller earned {logged}, and no trusted policy is clearly better."
    rest = f" The log can't tell about {', '.join(map(repr, unknown))}."
    return "Keep the logged controller", why + rest * bool(unknown)


def ranked(findings: Findings) -> list[str]:
    """The policies' names: the trusted ones first, and then by their `low`, highest first."""
    each = {name: finding.estimate for name, finding in findings.policies.items()}
    return sorted(each, key=lambda name: (not each[name].trusted, -each[name].low))


def table(findings: Findings) -> list[list[str]]:
    """The header, the log's row and a row for each policy."""

    def row(name: str, found: Finding, interval: str, more: str, verdict: str) -> list[str]:
        floor = "at least " if verdict == UNKNOWN else ""  # The model may not foresee a failure.
        failure = [f"{floor}{found.estimate.failure:.1%}"] if findings.can_fail else []
        values = number(found.by_model), number(found.by_fqe)
        return [name, number(found.estimate.value), interval, more, *failure, *values, verdict]

    failure = ["Failure"] if findings.can_fail else []
    header = ["Policy", "Value", "Interval", "Against the log", *failure, "Model", "FQE", "Verdict"]
    rows = [header, row(LOG, findings.log, "", "", "")]
    for name in ranked(findings):
        estimate = (found := findings.policies[name]).estimate
        interval = f"{number(estimate.low)} to {number(estimate.high)}"
        more = gain(estimate) if estimate.trusted else ""
        rows.append(row(printable(name), found, interval, more, standing(estimate)))
    return rows


def failed_checks(findings: Findings) -> Iterator[tuple[str, list[str]]]:
    """Each policy's name and reasons. Those that hold for every policy come first, once."""
    if shared := findings.log.estimate.reasons:
        yield "Every policy", list(map(printable, shared))
    for name in ranked(findings):
        if own := [r for r in findings.policies[name].estimate.reasons if r not in shared]:
            yield printable(name), list(map(printable, own))
