"""The networks that predict a step: a general one, and one that starts from a linear model."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rlcore.data.framing import Framing
from rlcore.learning import Target
from rlcore.offline.ensembles import ensemble
from rlcore.offline.whitening import Whitening
from rlcore.policies import Spaces

Sizes = tuple[int, ...]
_MEMORY = 0.995  # The decay of the running means in `PlantModel.trials`.


class Step(NamedTuple):
    """One predicted step, in raw units. Every field starts with the axes (members, rows).

    Attributes:
        endings: The probability of termination.
        spread: The predicted deviation of each state change and of the reward, as a share of how
            much that varies in the data.
        centre: The predicted mean of the same, on that scale.
    """

    states: Tensor
    rewards: Tensor
    endings: Tensor
    spread: Tensor
    centre: Tensor


def gaussians(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A network's outputs as means, bounded log deviations, and the logit of termination."""
    mean, log_std = outputs[..., :-1].chunk(2, dim=-1)
    log_std = 1 - functional.softplus(1 - log_std)
    return mean, functional.softplus(log_std + 6) - 6, outputs[..., -1]


class DynamicsModel(nn.Module):
    """Maps flat raw states and action vectors to Gaussians over the state's change and reward."""

    shift: Tensor
    gain: Tensor
    outcome_shift: Tensor
    outcome_scale: Tensor
    low: Tensor
    high: Tensor
    ends: Tensor

    def __init__(self, size: int, spaces: Spaces, hidden: Sizes, members: int) -> None:
        super().__init__()
        self.body = ensemble(size + spaces.n_actions, hidden, 2 * size + 3, members)
        # Predictions come from a running average of the weights, which is far less noisy.
        self.average = Target(self.body)
        for name, value in {"shift": 0.0, "gain": 1.0, "low": -math.inf, "high": math.inf}.items():
            self.register_buffer(name, torch.full((size,), value))
        self.register_buffer("outcome_shift", torch.zeros(size + 1))
        self.register_buffer("outcome_scale", torch.ones(size + 1))
        self.register_buffer("ends", torch.ones(()))

    def raw_outputs(self, body: nn.Module, states: Tensor, actions: Tensor) -> tuple[Tensor, ...]:
        """The scaled means and log deviations, and the logit of termination."""
        return gaussians(body(torch.cat([(states - self.shift) * self.gain, actions], dim=-1)))

    def outcomes(self, states: Tensor, following: Tensor, rewards: Tensor) -> Tensor:
        """The change of the state, and the reward, on the scale of their spread in the data."""
        outcomes = torch.cat([following - states, rewards[:, None]], dim=1) - self.outcome_shift
        return outcomes / torch.where(self.outcome_scale > 0, self.outcome_scale, 1)

    def errors(self, states: Tensor, actions: Tensor, outcomes: Tensor) -> tuple[Tensor, ...]:
        """In training: the errors, their log deviations, and the logit of termination."""
        mean, log_std, logit = self.raw_outputs(self.body, states, actions)
        return mean - outcomes, log_std, logit

    def forward(self, states: Tensor, actions: Tensor, noise: Tensor | None = None) -> Step:
        """Each member's step from the same rows, or from its own: sampled, or else the mean."""
        mean, log_std, logit = self.raw_outputs(self.average, states, actions)
        spread = log_std.exp()
        drawn = mean if noise is None else mean + spread * noise
        outcome = drawn * self.outcome_scale + self.outcome_shift
        following = torch.maximum(torch.minimum(states + outcome[..., :-1], self.high), self.low)
        varies = self.outcome_scale > 0
        endings = logit.sigmoid() * self.ends
        return Step(following, outcome[..., -1], endings, spread * varies, mean * varies)


class PlantModel(nn.Module):
    """Predicts the next reading. The history is shifted, and exogenous entries are held.

    Plants are near to linear and logs are short, so least squares goes first, and a network learns
    what it leaves. That correction counts only as far as it helps on rows that it has not seen.

    Attributes:
        trials: For each outcome, running means over those rows: of the correction times the
            residual, of the squares of both, and of the predicted variance.
    """

    linear: Tensor
    outcome_shift: Tensor
    outcome_scale: Tensor
    residual_scale: Tensor
    trials: Tensor
    low: Tensor
    high: Tensor
    ends: Tensor
    spares_rows: Tensor
    moves: Tensor
    to_raw: Tensor
    raw_shift: Tensor

    def __init__(self, framing: Framing, spaces: Spaces, hidden: Sizes, members: int) -> None:
        super().__init__()
        inputs, n = framing.size + spaces.n_actions, framing.width
        body = ensemble(inputs, hidden, 2 * n + 3, members)
        self.framing, self.body, self.average = framing, body, Target(body)
        self.whitening = Whitening(inputs)
        for name, value in {"low": -math.inf, "high": math.inf}.items():
            self.register_buffer(name, torch.full((n,), value))
        self.register_buffer("linear", torch.zeros(members, inputs + 1, n + 1))
        self.register_buffer("outcome_shift", torch.zeros(n + 1))
        self.register_buffer("outcome_scale", torch.ones(n + 1))
        self.register_buffer("residual_scale", torch.ones(n + 1))
        self.register_buffer("trials", torch.zeros(4, n + 1))
        self.register_buffer("ends", torch.ones(()))
        self.register_buffer("spares_rows", torch.zeros(()))
        moves = ~np.isin(np.arange(n + 1), framing.exogenous)
        if spaces.sizes:
            to_raw, shift = spaces.decode(np.arange(spaces.n_actions))[:, None], np.zeros(1)
        else:
            shift, to_raw = spaces.centre_and_radius[0], np.diag(spaces.centre_and_radius[1])
        if not framing.action_lags:  # Listed actions may be no numbers.
            to_raw = np.zeros(to_raw.shape)
        for name, array in {"moves": moves, "to_raw": to_raw, "raw_shift": shift}.items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32), persistent=False)

    def outcomes(self, states: Tensor, following: Tensor, rewards: Tensor) -> Tensor:
        """The change of the reading, and the reward, on the scale of their spread in the data."""
        change = (following - states)[:, : self.framing.width]
        scale = torch.where(self.outcome_scale > 0, self.outcome_scale, 1)
        return (torch.cat([change, rewards[:, None]], 1) - self.outcome_shift) / scale * self.moves

    def fit_linear(
        self, states: Tensor, actions: Tensor, outcomes: Tensor, weights: Tensor
    ) -> None:
        """Each member's least squares, with `weights` of shape (rows, members).

        Each is drawn towards a random model of its own, so they differ where the log is silent.
        """
        x = self.whitening.unclipped(torch.cat([states, actions], 1)).cpu().double()
        x, y = functional.pad(x, (0, 1), value=1.0), outcomes.cpu().double()
        eye = torch.eye(x.shape[1], dtype=x.dtype)
        plain = torch.linalg.solve(x.T @ x + 1e-6 * len(x) * eye, x.T @ y)
        noise = (y - x @ plain).square().mean(0)
        rng, varies = np.random.default_rng(0), y.std(0, correction=0) > 0
        for member, w in enumerate(weights.cpu().double().T):
            sizes, axes = torch.linalg.eigh((x * w[:, None]).T @ x)
            pull = noise + 1e-7 * len(x)
            anchor = torch.from_numpy(rng.standard_normal(plain.shape)) * varies
            aim = axes.T @ ((x * w[:, None]).T @ y + pull * anchor)
            self.linear[member] = axes @ (aim / (sizes.clamp(min=0)[:, None] + pull))
        self.residual_scale.copy_(noise.sqrt().clamp(min=1e-4))

    def _parts(self, body: nn.Module, states: Tensor, actions: Tensor) -> tuple[Tensor, ...]:
        x = self.whitening.unclipped(torch.cat([states, actions], dim=-1))
        return x @ self.linear[:, :-1] + self.linear[:, -1:], *gaussians(body(x.clamp(-10, 10)))

    def errors(self, states: Tensor, actions: Tensor, outcomes: Tensor) -> tuple[Tensor, ...]:
        """In training: the network's errors, their log deviations, and the logit of termination."""
        base, mean, log_std, logit = self._parts(self.body, states, actions)
        return (mean - (outcomes - base) / self.residual_scale) * self.moves, log_std, logit

    def try_on(self, states: Tensor, actions: Tensor, outcomes: Tensor, weights: Tensor) -> None:
        """Note how the network does on rows that it never trains on."""
        base, mean, log_std, _ = self._parts(self.average, states, actions)
        left = (outcomes - base) / self.residual_scale
        found = torch.stack([mean * left, mean.square(), left.square(), (2 * log_std).exp()])
        self.trials.lerp_((found * weights).mean((1, 2)), 1 - _MEMORY)

    def forward(self, states: Tensor, actions: Tensor, noise: Tensor | None = None) -> Step:
        """Each member's step from the same rows, or from its own: sampled, or else the mean."""
        base, mean, log_std, logit = self._parts(self.average, states, actions)
        both, own, left, claimed = self.trials
        share = torch.where(own > 0, both / own, 1).clamp(0, 1)
        missed = (left - 2 * share * both + share**2 * own).clamp(min=0)
        widening = torch.where(claimed > 0, missed / claimed, 1).sqrt()
        varies, n = (self.outcome_scale > 0) * self.moves, self.framing.width
        centre = (base + share * mean * self.residual_scale) * varies
        spread = log_std.exp() * widening * self.residual_scale * varies
        drawn = centre if noise is None else centre + spread * noise[..., : n + 1]
        outcome = (drawn * self.outcome_scale + self.outcome_shift) * self.moves
        states = states.expand(len(outcome), -1, -1)
        moved = (states[..., :n] + outcome[..., :-1]).minimum(self.high).maximum(self.low)
        readings = torch.where(self.moves[:-1] > 0, moved, states[..., :n])
        for start, size in self.framing.texts:
            label = readings[..., start : start + size].argmax(-1)
            readings[..., start : start + size] = functional.one_hot(label, size)
        raw = (actions @ self.to_raw + self.raw_shift).expand(len(outcome), -1, -1)
        following = torch.cat(self.framing.pieces(states, raw, readings), dim=-1)
        return Step(following, outcome[..., -1], logit.sigmoid() * self.ends, spread, centre)
