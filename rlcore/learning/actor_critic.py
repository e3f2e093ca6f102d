"""An actor and a critic of states, which may share layers and may have a memory."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore._base.trees import Arrays
from rlcore._persist.names import stored
from rlcore.data.batch import Batch
from rlcore.learning.inputs import Normalizer
from rlcore.learning.layers import Dense, held_still
from rlcore.learning.learner import Learner, estimate
from rlcore.learning.networks import Network, encoder_layers, through
from rlcore.learning.recurrent import Cell, RecurrentNetwork, Sequences, chains_of, sequences_in
from rlcore.learning.sets import in_parts
from rlcore.learning.settings import NeuralSettings
from rlcore.learning.step import reads_are_slow
from rlcore.policies.remembering import MEMORY
from rlcore.policies.settings import code, fixed

Rows = dict[str, Any]
"""Some rows of a rollout: each column by its name."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCriticShape(NeuralSettings):
    """How an actor and its critic are built."""

    critic: Callable[[], nn.Module] | None = code(fixed=True)
    """A function that makes your own critic: a module from observations to (rows, 1)."""
    share_features: bool = fixed(False)
    """Let the actor and critic share the CNN or your own network, or else the hidden layers."""
    memory: Literal["lstm", "gru"] | None = fixed(None)
    """Remember the episode so far, in a recurrent layer that follows the last hidden layer and
    is as wide."""


@stored("calibrated", optional=["calibrated"])
class ActorCriticLearner(Learner):
    """Has `model.actor`, `model.critic`, and `model.returns`, the scale of the critic's outputs.

    Attributes:
        calibrated: Whether the observations' statistics came from a dataset. They then hold still.
    """

    settings: ActorCriticShape
    calibrated = False

    def build(self, actor: Network, *last: nn.Module) -> None:
        """Build the actor from `actor` followed by the layers in `last`, and build the critic."""
        s, model = self.settings, self.model
        model.actor = Network(actor, *last)
        critic: Any = self.network(1, 1.0) if s.critic is None else self._users_critics(1, 1)[0]
        if (s.memory or s.share_features) and (len(actor) < 2 or type(actor[-1]) is not Dense):
            raise UsageError(
                f"{'memory' if s.memory else 'share_features'} needs the features before the "
                "actor's last layer, and this network gives the actor's outputs. Leave out its "
                "last layer."
            )
        if s.share_features:
            shared = (not s.memory and encoder_layers(critic)) or len(critic) - 1
            critic = Network(actor[:shared], critic[shared:])
        model.critic = critic
        if s.memory:
            cell = Cell(s.memory, actor[-1].in_features)
            model.actor = RecurrentNetwork(actor[:-1], cell, Network(actor[-1], *last))
            cell = cell if s.share_features else Cell(s.memory, critic[-1].in_features)
            model.critic = RecurrentNetwork(critic[:-1], cell, critic[-1:])
            if s.compile:
                warnings.warn(
                    "compile=True does not cover memory, so going on without.", stacklevel=2
                )
        model.returns = Normalizer(clip=math.inf)  # It is the identity until it sees returns.

    def _update_statistics(self, observations: Any) -> None:
        if not (self.settings.memory or self.calibrated):
            super()._update_statistics(observations)

    def learn(self, batch: Batch) -> Any:
        result = super().learn(batch)
        # A rollout's memories must be made under the statistics that its update reads it with.
        if self.settings.memory and self.model.inputs.normalizes and not self.calibrated:
            super()._update_statistics(batch.observations)
        return result

    def outputs_and_values(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The actor's outputs and the critic's, with what they share computed once."""
        actor, critic, x = self.model.actor, self.model.critic, rows["observations"]
        if not self.settings.memory:
            if not (self.settings.share_features and type(actor) is type(critic) is Network):
                return actor(x), critic(x).squeeze(1)
            own, other = list(actor), list(critic)
            while own and other and own[0] is other[0]:
                x = through([own.pop(0)], x)
                other.pop(0)
            return through(own, x), through(other, x).squeeze(1)
        outputs = []
        for network, memory in self._with_memories(rows[MEMORY]):
            features = network.before(x)
            if "sequences" in rows:
                outputs.append(network.cell.along(features, memory, rows["sequences"]))
            else:
                outputs.append(network.cell(features, memory)[:, : network.cell.width])
        return actor.after(outputs[0]), critic.after(outputs[-1]).squeeze(1)

    def next_values(self, batch: Batch, values: Tensor) -> Tensor:
        """The critic's outputs for the next states, given those for the states."""
        s, critic, after = self.settings, self.model.critic, batch.next_observations
        if s.memory:
            memory = self._with_memories(batch.notes[MEMORY])[-1][1]
            return critic(after, critic(batch.observations, memory)[1])[0].squeeze(1)  # type: ignore[no-any-return]
        if getattr(s, "postprocess", None) is not None or reads_are_slow(self.device):
            return in_parts(critic, after).squeeze(1)  # type: ignore[no-any-return]
        # Most next states are the states of other rows.
        result, ends = values[batch.followers], (batch.followers < 0).nonzero().squeeze(1)
        return result.index_put_((ends,), in_parts(critic, trees.take(after, ends))[:, 0])

    def _with_memories(self, memory: Any) -> list[tuple[RecurrentNetwork, Any]]:
        """Pair the actor, and a critic that has its own memory, with their parts of `memory`."""
        actor, critic = self.model.actor, self.model.critic
        parts = [(actor, memory[:, : actor.memory_size]), (critic, memory[:, actor.memory_size :])]
        return parts[: 1 + (memory.shape[1] > actor.memory_size)]

    def blank_memory(self, rows: int, acting_only: bool) -> np.ndarray:
        """The memory that an episode starts with. Only learning needs the critic's part."""
        has_second = not (acting_only or self.settings.share_features)
        size = self.model.actor.memory_size + has_second * self.model.critic.memory_size
        return np.zeros((rows, size), np.float32)

    def remembering(
        self, observations: Arrays, memory: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`outputs` for a learner with a memory, and the memory that follows."""
        inputs, parts = self.model.inputs, self._with_memories(memory)
        results: list[Any] = [None]
        if self._on_cpu and inputs.in_numpy:
            x = inputs.infer(observations)
            results = [network.infer(x, own) for network, own in parts]
        if any(result is None for result in results):
            with held_still(self.model):
                x = inputs(trees.tree_map(self.tensor, observations))
                found = (network(x, self.tensor(own)) for network, own in parts)
                results = [[part.cpu().numpy() for part in result] for result in found]
        return results[0][0], np.concatenate([result[1] for result in results], axis=1)

    def estimate_values(self, observations: Arrays) -> np.ndarray:  # type: ignore[override]
        critic, scale = self.model.critic, self.model.returns
        if not self.settings.memory:
            return estimate(self, observations, lambda x: scale.inverse(critic(x).squeeze(1)))
        rows = len(next(trees.leaves(observations)))
        blank = torch.zeros(rows, critic.memory_size, device=self.device)
        return estimate(self, observations, lambda x: scale.inverse(critic(x, blank)[0].squeeze(1)))

    def in_sequences(self, rollout: Rows, followers: Tensor, parts: int) -> Iterator[Rows]:
        """The rollout's stretches of episodes, shuffled, and cut into parts of nearly equal size.

        A cut may fall anywhere, since each row stores the memory from before its step.
        """
        links = followers.cpu().numpy()
        chains = chains_of(links)
        order = np.concatenate([chains[index] for index in self.rng.permutation(len(chains))])
        for rows in np.array_split(order, parts):
            sequences = Sequences(*map(self.tensor, sequences_in(rows, links)))
            yield trees.take(rollout, self.tensor(rows)) | {"sequences": sequences}
