"""`assess`, which runs both estimators on every policy, and the `Verdict` that it returns."""

import dataclasses
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from rich.cells import cell_len

from rlcore._base import checks, files, seeds
from rlcore._base.checks import MistakeError, UsageError, UsageTypeError, suggestion
from rlcore._base.files import PathLike
from rlcore.core.policy import AgentLike
from rlcore.data.dataset import Dataset, framing_of
from rlcore.offline.dynamics import FEWEST_TO_SPLIT
from rlcore.offline.evaluators import FQE, Estimate, fqe_steps, gamma_of
from rlcore.offline.evidence import checks as reasons
from rlcore.offline.evidence.coverage import far_share
from rlcore.offline.evidence.fitted_q import FittedQ, Markov, counted_value
from rlcore.offline.evidence.players import Player
from rlcore.offline.evidence.rollouts import starts_of
from rlcore.offline.evidence.simulation import best_simulation, can_model
from rlcore.offline.verdicts import wording
from rlcore.offline.verdicts.examples import Examples
from rlcore.offline.verdicts.wording import Finding, Findings, number
from rlcore.policies.fitting import require_dataset

_WIDTH = 100
_BULLET = textwrap.TextWrapper(_WIDTH, initial_indent="  - ", subsequent_indent="    ")
_SHARED_ERROR = 0.03  # What all of the model's members get wrong alike, as a share of the scale.


class Verdict(Mapping[str, Estimate]):
    """Each policy's `Estimate` by name. Print it for the advice, the table and the reasons.

    Attributes:
        best: Of the trusted policies whose whole interval lies above the log's value, the name of
            the one with the highest `low`; None if there is none.
        behaviour_value: What the logged behaviour earned.
    """

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.best = wording.best_of(findings)
        self.gamma, self.behaviour_value = findings.gamma, findings.log.estimate.value

    def __getitem__(self, name: str) -> Estimate:
        if name not in (found := self._findings.policies):
            raise KeyError(f"No policy was named {name!r}.{suggestion(str(name), found)}")
        return found[name].estimate

    def __iter__(self) -> Iterator[str]:
        return iter(self._findings.policies)

    def __len__(self) -> int:
        return len(self._findings.policies)

    def write_html(self, path: PathLike) -> None:
        """Write one page, which loads nothing else: the values, the rollouts and the checks."""
        from rlcore.offline.verdicts.page import page  # It needs matplotlib, which is slow to load.

        files.require_writable(target := files.as_path("The page's path", path))
        text = page(self._findings)
        with files.replacing(target) as scratch:
            scratch.write_text(text, encoding="utf-8")

    def __str__(self) -> str:
        found = self._findings
        table = wording.table(found)
        widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
        lines = [textwrap.fill(" ".join(wording.headline(found)), _WIDTH), ""]
        for row in table:
            pads = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
            middle = (pad + cell for pad, cell in zip(pads[1:-1], row[1:-1], strict=True))
            lines.append("  ".join([row[0] + pads[0], *middle, row[-1]]).rstrip())
        lines += ["", *(textwrap.fill(note, _WIDTH) for note in found.notes)]
        for name, faults in wording.failed_checks(found):
            lines += ["", f"{name}:", *map(_BULLET.fill, faults)]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Verdict(best={self.best!r}, policies={list(self)})"


def assess(
    policies: Mapping[str, AgentLike],
    dataset: Dataset,
    gamma: float | None = None,
    *,
    steps: int | None = None,
    seed: int = 0,
) -> Verdict:
    """Say which of `policies` to try in place of the logged behaviour, or why the log can't tell.

    Each is played in a model that is learned from the log, and valued by fitted Q evaluation. The
    policies are left as they were, and each one's result is the same whichever others there are.

    Args:
        policies: By name: agents, other `AbstractPolicy`s, or functions `env -> action`. One with
            a memory, such as a PI controller, clears it in `pre_episode`.
        gamma: The one discount that all are compared by. By default the agents' own, or 0.99.
        steps: The updates for each estimator's networks. By default they follow from the size of
            the log and from `gamma`.
    """
    steps = None if steps is None else checks.count("steps", steps)
    return judged(policies, dataset, gamma, seed, steps, {} if steps is None else {"steps": steps})


def judged(
    policies: Mapping[str, AgentLike],
    dataset: Dataset,
    gamma: float | None,
    seed: int,
    model_steps: int | None,
    fqe: Mapping[str, Any],
) -> Verdict:
    """`assess`, with the model's updates and FQE's keywords given apart."""
    if not isinstance(policies, Mapping) or not all(isinstance(name, str) for name in policies):
        raise UsageTypeError(
            f'assess takes the policies by name, as in assess({{"iql": agent}}, dataset); got '
            f"{policies!r}."
        )
    if not policies:
        raise UsageError("assess needs at least one policy.")
    require_dataset(dataset, "assess")
    gamma = shared_gamma(policies) if gamma is None else checks.number("gamma", gamma, 0, 1)
    seed, players = checks.count("seed", seed, minimum=0), {}
    with seeds.globals_kept():
        for name, policy in policies.items():  # Each is tried before anything is trained.
            try:
                players[name] = player = Player(policy, dataset, seed)
                player.try_out()
            except MistakeError as error:
                kind = UsageTypeError if isinstance(error, TypeError) else UsageError
                raise kind(f"The policy {name!r}: {error}") from None
        if not can_model(dataset):
            return Verdict(_by_fqe_alone(policies, dataset, gamma, {"seed": seed, **fqe}))
        return Verdict(_Estimators(dataset, gamma, seed, model_steps, fqe).findings(players))


def shared_gamma(policies: Mapping[str, AgentLike]) -> float:
    """The discount that the agents have in common."""
    own = {name: gamma for name, p in policies.items() if (gamma := gamma_of(p)) is not None}
    if len(set(own.values())) > 1:
        raise UsageError(
            f"The agents learned with different discounts, {own}, and a comparison needs one. Give "
            "the gamma to judge them by."
        )
    return next(iter(own.values()), 0.99)


class _Estimators:
    """The model and FQE, each fitted once to the log and to no policy."""

    def __init__(
        self, given: Dataset, gamma: float, seed: int, steps: int | None, fqe: Mapping[str, Any]
    ) -> None:
        self.given, self.model = given, (model := best_simulation(given, gamma, steps, seed))
        data, starts, settings = model.data, model.starts, dict(fqe)
        steps = settings.pop("steps", None) or fqe_steps(gamma)
        # Values count only as far as the logged episodes go, so any discount below 1 will do.
        is_endless = gamma == 1 and not data.terminated.any()
        settings = {"batch_size": 128} | settings | {"gamma": 1 - 1e-3 if is_endless else gamma}
        weights = model.clone.weights(model.since)
        self.values = FittedQ(data, settings, steps, seed, weights)
        by_fqe, fitted, solved = self.values.of_clone(model.clone, starts)
        by_model = model.cloned.by_start(model.cloned.returns(gamma))
        faults = model.log_faults() + model.model_faults()
        faults += reasons.unsettled(fitted, solved, starts.scale)
        faults += reasons.misjudged("FQE", model.gaps(by_fqe), starts)
        if len(data) < FEWEST_TO_SPLIT:
            faults = [f"The log has only {len(data)} transitions, too few to check an estimate by."]
        gaps = map(model.gaps, (by_model, by_fqe))
        self.biases = [float(each.mean()) if len(each) else 0.0 for each in gaps]
        # Weighted rows stand only roughly for a changed plant, or for a log free of hidden causes.
        self.margin = _SHARED_ERROR * starts.scale * (1 if weights is None else 2)
        # On a plant that has changed, the logged returns are out of date.
        logged = float((by_model if model.since else starts.returns).mean())
        failure = model.failures(model.cloned)[1]
        log = Estimate(logged, logged, logged, logged, 0.0, not faults, tuple(faults), failure)
        self.log = Finding(log, float(by_model.mean()), float(by_fqe.mean()))
        self.examples = Examples(data, starts, model.cloned)

    def finding(self, player: Player) -> Finding:
        """Both estimators' result for one policy."""
        model, log, scale = self.model, self.log.estimate, self.model.starts.scale
        value, doubt, luck = model.value_of(rollouts := model.play(player))
        policy = Markov(player, model.data, rollouts)
        solution, far = self.values.solve(policy.next_actions), far_share(policy, model.data)
        by_fqe = counted_value(solution, policy, rollouts)
        faults = reasons.far_actions(far) + model.faults_of(rollouts)
        faults += model.compared(rollouts, by_fqe)
        faults += [*reasons.vague(value - doubt, value + doubt, scale + 4 * luck), *log.reasons]
        ends = value + (np.hypot(doubt, luck) + self.margin) * np.array([-1, 1])
        # The interval holds both estimators, each also less what it gets wrong about the clone.
        ends = np.array([*ends, *ends - self.biases[0], by_fqe[0], by_fqe[0] - self.biases[1]])
        checked = far, not faults, tuple(faults), *model.failures(rollouts)
        estimate = Estimate(value, float(ends.min()), float(ends.max()), log.value, *checked)
        traces = self.examples.traces_of(model.data, rollouts)
        return Finding(estimate, value, float(by_fqe[0]), traces)

    def findings(self, players: Mapping[str, Player]) -> Findings:
        """The results for every policy."""
        model, data, starts = self.model, self.model.data, self.model.starts
        where = f"the starts of {len(starts.rows):,} logged episodes"
        where = where if data.has_episodes else f"{len(starts.rows)} points in the log"
        basis = (
            f"A value is the sum of the rewards over up to {starts.limits.max():,} steps, "
            f"discounted by gamma {model.gamma:g}, from {where}. Higher is better. Model and FQE "
            "are the two estimators; in the log's row they judge a clone of its behaviour."
        )
        return Findings(
            model.gamma,
            self.log,
            {name: self.finding(player) for name, player in players.items()},
            repr(self.given),
            [basis, *self._notes()],
            is_randomized=data.propensity is not None or data.randomized is not None,
            can_fail=data.done_function is not None or bool(data.terminated.any()),
            examples=self.examples,
            foresight=model.foresight,
        )

    def _notes(self) -> Iterator[str]:
        """What the estimators made of the log, where that is not what they were given."""
        model, given, used = self.model, framing_of(self.given), self.model.data.framing
        if model.since:
            yield (
                "The plant changed within the log, so the estimators learned only from transition "
                f"{model.since:,} on. The log's value is what a clone of its behaviour would earn "
                f"now; over the whole log it earned {number(model.starts.returns.mean())}."
            )
        if given is None or used is None:
            return
        if used.history > max(given.history, 1):
            yield (
                "The plant remembers more than the state holds, so the estimators used "
                f"history={used.history}. Agents may do better with the log loaded so."
            )
        if found := [i for i in used.exogenous if i < given.width and i not in given.exogenous]:
            names = ", ".join(reasons.state_name(model.data, i) for i in found)
            yield (
                "The estimators replayed the columns that jump as set points do, whatever the "
                f"actions. To make that explicit, load the log with exogenous=[{names}]."
            )


def _by_fqe_alone(
    policies: Mapping[str, AgentLike], data: Dataset, gamma: float, fqe: Mapping[str, Any]
) -> Findings:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "FQE's estimate can't be trusted")
        each = {k: FQE(p, data, gamma, **fqe).eval() for k, p in policies.items()}
    # Each fit gives the log a slightly different value, so all are compared with the highest.
    logged, found = max(estimate.behaviour_value for estimate in each.values()), {}
    scale = starts_of(data, data.rewards, gamma).scale
    for name, estimate in each.items():
        faults = (*estimate.reasons, *reasons.vague(estimate.low, estimate.high, 2 * scale))
        own = dataclasses.replace(
            estimate, behaviour_value=logged, trusted=not faults, reasons=faults
        )
        found[name] = Finding(own, None, estimate.value)
    basis = (
        f"A value is the sum of the rewards, discounted by gamma {gamma:g}, from the start of the "
        f"{data.n_episodes:,} logged episodes. Higher is better."
    )
    note = (
        "No model can be learned of these states and actions, so FQE stands alone, and nothing "
        "checks where a policy would lead."
    )
    log = Finding(Estimate(logged, logged, logged, logged), None, logged)
    return Findings(gamma, log, found, repr(data), [basis, note], data.propensity is not None)
