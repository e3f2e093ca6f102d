"""`--init-from`: starting a run from what another agent has learned."""

import copy
from pathlib import Path

from rlcore._base.checks import UsageError
from rlcore.experiment import Experiment
from rlcore.experiments.recipes import sources
from rlcore.experiments.runs import folder
from rlcore.experiments.runs.scoring import Scorer


def starting_file(source: str, out: Path | None) -> Path:
    """Find the agent's file. A resumed run uses its own copy, as the source may have changed."""
    if out is not None and folder.has_checkpoints(out) and (out / folder.INITIAL).exists():
        return out / folder.INITIAL
    if not (path := Path(source)).exists():
        raise UsageError(f"There is no {path} for --init-from.{sources.nearest(path)}")
    path = folder.fitted_policy(path) or path
    return path if path.is_file() else folder.StoredRun(path).agent_file(None)


def start_from(path: Path, experiment: Experiment) -> None:
    """Give the agent the file's model. Its settings, schedules and generators stay its own."""
    scorer = Scorer(experiment)
    policy = getattr(scorer.learning_agent(), "policy", None)
    learner = getattr(policy, "learner", None)
    if policy is None or learner is None or not hasattr(learner, "model"):
        scorer.load(path)
        return
    fresh = copy.deepcopy(policy.state_dict())
    scorer.load(path)
    learned = copy.deepcopy(learner.model.state_dict())
    policy.load_state_dict(fresh)
    learner.model.load_state_dict(learned)
