"""Training the ensemble that predicts the next state, the reward and termination."""

import dataclasses
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor
from torch.nn import functional

from rlcore._base.checks import UsageError
from rlcore._base.limits import MEMBERS
from rlcore._persist.names import stored
from rlcore.algorithms import configured_by
from rlcore.data.framing import Framing, give_framing
from rlcore.data.signature import image_layout
from rlcore.envs.spaces import numbered
from rlcore.learning.inputs import Inputs
from rlcore.learning.layers import awaits_seed, seed_weights
from rlcore.offline.base import OfflineLearner, Part
from rlcore.offline.dynamics_models import DynamicsModel, PlantModel
from rlcore.offline.ensembles import IDLE, EnsembleSettings, action_vectors, bootstrap_weights
from rlcore.offline.statistics import spread_evenly
from rlcore.policies import Batch, Dataset, Spaces
from rlcore.policies.fitting import shaped
from rlcore.policies.settings import code, fixed

_MARGIN = 0.25  # Predictions may leave the data's range by this share of it.
_MOST_STARTS, _MOST_FITTED, _MOST_REPLAYED = 10_000, 200_000, 1_000_000
FEWEST_TO_SPLIT = 200
LONGEST_HORIZON = 1_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicsSettings(EnsembleSettings):
    """The settings of `LeaEnv`'s models."""

    reward_transform: Callable[[float], float] | None = code(fixed=True)
    members: int = fixed(5)
    """How many models there are."""

    limits = {"members": (2, MEMBERS)}


@stored("step", "starts", "longest", "replay", optional=["replay"])
class DynamicsLearner(OfflineLearner):
    """Trains `model.dynamics`, and keeps what an env made of it needs.

    Attributes:
        starts: States in which the dataset's episodes start.
        longest: The length of the dataset's longest episode.
        replay: With exogenous columns: their logged values after each step from each start, end
            to end; where each start's begin; and where they end.
        row_weights: How much each row of the dataset counts, if not all alike.
    """

    settings: DynamicsSettings
    replay: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
    row_weights: np.ndarray | None = None
    _unsaved = ("row_weights",)

    def __init__(self, spaces: Spaces, settings: DynamicsSettings) -> None:
        require_modelled(spaces)
        super().__init__(spaces, settings)
        # The model scales the states itself.
        self.model.inputs = Inputs(spaces.state, images=settings.images)
        size = math.prod(spaces.state.shape or ())
        self.model.dynamics = DynamicsModel(size, spaces, settings.hidden, settings.members)
        self.step = self.gradient_step(self.model.dynamics.body)
        self.starts, self.longest = np.zeros((0, size), np.float32), 0

    def _idle(self) -> tuple[str, ...]:
        return *IDLE, "gamma", "tau", "normalize_observations"

    def _frame(self, framing: Framing | None) -> None:
        if framing is None or self.framing is not None:
            return
        give_framing(self, framing)
        s, was_seeded = self.settings, not awaits_seed(self.model)
        drawn = next(self.model.parameters()).detach().cpu().numpy().tobytes()
        self.model.dynamics = PlantModel(framing, self.spaces, s.hidden, s.members)
        if was_seeded:  # An agent's part has no generator of its own, but its weights are seeded.
            rng = self.rng if "rng" in vars(self) else np.random.default_rng(zlib.crc32(drawn))
            seed_weights(self.model, int(rng.integers(2**31)))

    def calibrate(self, dataset: Dataset) -> None:
        require_unmasked(dataset)
        self._frame(framing := dataset.framing)
        space: Any = self.spaces.state
        before, after = (
            x.reshape(len(x), -1).astype(np.float32, copy=False)
            for x in (dataset.observations, dataset.next_observations)
        )
        first = spread_evenly(dataset.initial_rows, _MOST_STARTS)
        if framing is not None and framing.exogenous:
            first = self._keep_replay(dataset, first)
        self.starts, model = before[first], self.model.dynamics
        read = slice(framing.width if framing else None)
        before, after = before[:, read], after[:, read]
        rewards = shaped(self.settings.reward_transform, dataset.rewards)
        outcomes = np.column_stack([after - before, rewards.astype(np.float32)])
        low, high = np.minimum(before.min(0), after.min(0)), np.maximum(before.max(0), after.max(0))
        margin, deviation = _MARGIN * (high - low), _deviation(before)
        values = {
            "outcome_shift": outcomes.mean(0, dtype=float),
            "outcome_scale": _deviation(outcomes),
            "low": np.maximum(low - margin, space.low.ravel()[read]),
            "high": np.minimum(high + margin, space.high.ravel()[read]),
            "ends": np.array(dataset.terminated.any()),
        }
        if framing is None:
            values["shift"] = before.mean(0, dtype=float)
            values["gain"] = (deviation > 0) / np.where(deviation > 0, deviation, 1)
        for name, value in values.items():
            getattr(model, name).copy_(torch.from_numpy(np.array(value, np.float32)))
        self.fit_linear(dataset)
        self.longest, self.calibrated = int(dataset.episode_lengths.max()), True

    def reach(self, values: np.ndarray) -> None:
        """Let predictions go down to `values[0]` and up to `values[1]`, where those are not NaN."""
        if values.size:
            model, (low, high) = self.model.dynamics, self.tensor(values.astype(np.float32))
            model.low.copy_(model.low.fmin(low))
            model.high.copy_(model.high.fmax(high))

    def fit_linear(self, dataset: Dataset) -> None:
        """Fit the part of the models that needs no updates, if they have one."""
        if isinstance(model := self.model.dynamics, PlantModel):
            rows = spread_evenly(np.arange(len(dataset)), _MOST_FITTED)
            states, actions = self.states(dataset.observations[rows]), dataset.actions[rows]
            vectors, following = self.vectors(actions), self.states(dataset.next_observations[rows])
            rewards = self.tensor(shaped(self.settings.reward_transform, dataset.rewards[rows]))
            weights = self.tensor(bootstrap_weights(rows, self.settings.members, self.row_weights))
            inputs = torch.cat([states, vectors], 1).cpu().numpy()
            model.whitening.fit(inputs, self.framing, doubting=True)
            model.fit_linear(states, vectors, model.outcomes(states, following, rewards), weights)
            # Too short a log has no rows to spare, and its network counts in full.
            model.spares_rows.fill_(len(dataset) >= FEWEST_TO_SPLIT)

    def _keep_replay(self, dataset: Dataset, first: np.ndarray) -> np.ndarray:
        """Keep what the exogenous columns did after these starts, and return those it has kept."""
        assert self.framing is not None
        lengths = dataset.episode_lengths[np.searchsorted(dataset.initial_rows, first)]
        if lengths.sum() > _MOST_REPLAYED:
            lengths = lengths.clip(max=max(_MOST_REPLAYED // len(first), LONGEST_HORIZON))
            kept = slice(None, None, -(-int(lengths.sum()) // _MOST_REPLAYED))
            first, lengths = first[kept], lengths[kept]
        ends = np.cumsum(lengths)
        rows = np.arange(ends[-1]) + np.repeat(first - (ends - lengths), lengths)
        logged = dataset.next_observations[np.ix_(rows, self.framing.exogenous)]
        self.replay = logged, ends - lengths, ends
        return first

    def prepare(self, batch: Batch) -> Batch:
        weights = bootstrap_weights(batch.indices, self.settings.members, self.row_weights)
        ready = super().prepare(dataclasses.replace(batch, weights=weights))
        ready.observations = self.states(batch.observations)
        ready.next_observations = self.states(batch.next_observations)
        ready.actions = self.vectors(batch.actions)
        return ready

    def update(self, batch: Batch) -> dict[str, Tensor]:
        if isinstance(model := self.model.dynamics, PlantModel) and model.spares_rows:
            if (spare := batch.indices % 10 == 9).any():
                rows = batch[spare]
                outcomes = model.outcomes(rows.observations, rows.next_observations, rows.rewards)
                weights = rows.weights.mean(1, keepdim=True)
                model.try_on(rows.observations, rows.actions, outcomes, weights)
            batch.weights = batch.weights * ~spare[:, None]
        report = self.step(self.likelihood_loss, batch, learning_rate=self.learning_rate)
        model.average.follow(max(20 / (20 + self.updates), 0.002))
        return report

    def likelihood_loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The negative log-likelihood of the state's change, the reward and termination."""
        model, states = self.model.dynamics, batch.observations
        outcomes = model.outcomes(states, batch.next_observations, batch.rewards)
        errors, log_std, logit = model.errors(states, batch.actions, outcomes)
        squares = errors**2
        # Weighing by the deviation stops a model from explaining hard rows away as noise.
        gaussian = (0.5 * squares * (-2 * log_std).exp() + log_std) * log_std.detach().exp()
        ended = batch.terminated.float().expand_as(logit)
        ending = functional.binary_cross_entropy_with_logits(logit, ended, reduction="none")
        loss = (batch.weights.T * (gaussian.mean(-1) + ending * model.ends)).mean()
        return loss, {"squared_error": squares.mean()}

    def states(self, observations: np.ndarray) -> Tensor:
        """Raw observations as flat float rows."""
        return self.tensor(np.array(observations, np.float32).reshape(len(observations), -1))

    def vectors(self, actions: np.ndarray) -> Tensor:
        """Raw actions as the model reads them."""
        return action_vectors(self.spaces, self.tensor(self.spaces.encode(actions)))


class Dynamics(Part[DynamicsLearner]):
    """The models of a `LeaEnv`, as `fit`, hooks and files see them."""

    @configured_by(DynamicsSettings)
    def __init__(self, spaces: Spaces, settings: DynamicsSettings) -> None:
        super().__init__(DynamicsLearner(spaces, settings))


def _deviation(rows: np.ndarray) -> np.ndarray:
    """Exactly 0 for a column that never changes, whatever rounding does to its mean."""
    return np.where(rows.max(0) > rows.min(0), rows.std(0, dtype=float), 0.0)


def require_modelled(spaces: Spaces) -> None:
    """Refuse spaces that a Gaussian model can't describe."""
    if not isinstance(spaces.state, Box) or image_layout(spaces.state):
        raise UsageError(
            f"A dynamics model needs a Box of measurements as its state, not {spaces.state}. "
            "Flatten the states into one, or use a model-free algorithm and FQE."
        )
    if not isinstance(numbered(spaces.action), Box | Discrete):
        raise UsageError(f"A dynamics model needs Box or Discrete actions, not {spaces.action}.")


def require_unmasked(dataset: Dataset) -> None:
    """Refuse data in which actions are sometimes illegal, which the model would not know."""
    if dataset.masks is not None and not dataset.masks.all():
        raise UsageError(
            "A dynamics model does not predict which actions are legal, and this dataset has "
            "masks. Use BC or CQL, and FQE."
        )
