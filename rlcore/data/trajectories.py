"""Trajectories keep an agent's experience, and say when and on what its learner updates."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rlcore._base import checks, limits, seeds
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore._persist.state import Saved, Seeded
from rlcore.data.batch import Batch
from rlcore.data.buffer import ReplayBuffer, require_room_for_batch
from rlcore.data.following import Follower, SameAsSetting
from rlcore.data.links import Links
from rlcore.data.protocols import Sampler, Storage, require_members
from rlcore.data.samplers import PrioritizedSampler, UniformSampler
from rlcore.envs.base import AbstractEnv, has_players
from rlcore.envs.vector.base import VectorEnv
from rlcore.envs.vector.devices import to_numpy

if TYPE_CHECKING:
    from torch import Tensor

Streams = Sequence[Hashable]
"""For each row, the lane and player that it belongs to."""


class AbstractTrajectory(Seeded):
    """What `Agent` needs from a store of experience."""

    def push(self, batch: Batch, streams: Streams) -> None:
        """Take one step's transitions."""
        raise NotImplementedError

    def batches(self) -> Iterable[Batch]:
        """The batches that the learner should update on now."""
        raise NotImplementedError

    def pre_experiment(self, env: AbstractEnv) -> None:
        """Called when a learning run starts in `env`."""

    def cut(self, streams: Streams | None = None) -> None:
        """Close the open episodes of some streams, or of all, as truncated."""

    def reprioritize(self, batch: Batch, errors: np.ndarray | Tensor) -> None:
        """Called with the learner's error on each row of `batch`."""


@stored("buffer", "sampler", "dataset_sampler", due="_due", optional=["dataset_sampler"])
class Trajectory(Follower, AbstractTrajectory):
    """Experience replay: a buffer, a sampler, and how often to update. Either can be assigned.

    Args:
        buffer: A `ReplayBuffer`, or another `Storage`.
        sampler: A `UniformSampler`, or another `Sampler`.
        learning_starts: Transitions to collect before the first update.
        train_freq: Update each time this many more have come, counted over all lanes.
        gradient_steps: How many batches each time; -1 for as many as `train_freq`.

    Attributes:
        dataset_sampler: With prioritised replay, the sampler that `fit` keeps for its dataset.
    """

    _unsaved = ("learning_starts", "train_freq", "gradient_steps", "_mirror")
    _mirror: Callable[[Storage, Sampler], Storage] | None = None
    """Gives a copy of the buffer on the GPU, for the sampler to draw from."""
    dataset_sampler: PrioritizedSampler | None = None
    learning_starts, train_freq, gradient_steps = SameAsSetting(), SameAsSetting(), SameAsSetting()

    def __init__(
        self,
        buffer: Storage,
        sampler: Sampler,
        learning_starts: int = 0,
        train_freq: int = 1,
        gradient_steps: int = 1,
    ) -> None:
        self.buffer: Any = buffer
        self.sampler: Any = sampler
        self._check_parts()
        if isinstance(buffer, ReplayBuffer) and isinstance(sampler, UniformSampler):
            require_room_for_batch(buffer.spaces.state, sampler.batch_size, "Lower batch_size.")
        self.learning_starts = checks.count("learning_starts", learning_starts, minimum=0)
        self.train_freq = checks.count("train_freq", train_freq)
        is_matched = gradient_steps == -1
        self.gradient_steps = -1 if is_matched else checks.count("gradient_steps", gradient_steps)
        self._due = 0

    def __len__(self) -> int:
        return len(self.buffer)

    def _inner_parts(self) -> list[object]:
        return [self.sampler, self.dataset_sampler]

    def _check_parts(self) -> None:
        require_members(self.buffer, ["added", "add", "cut", "__len__", "__getitem__"], "A Storage")
        require_members(self.sampler, ["sample"], "A Sampler")

    def seed(self, seed: int) -> None:
        self._check_parts()
        if hasattr(self.sampler, "seed"):
            self.sampler.seed(seed)
        if hasattr(self.buffer, "seed"):
            self.buffer.seed(seeds.derive(seed, seeds.Stream.TRAJECTORY))

    def pre_experiment(self, env: AbstractEnv) -> None:
        self._check_parts()
        if hasattr(self.sampler, "pre_experiment"):
            self.sampler.pre_experiment(env)

    def push(self, batch: Batch, streams: Streams) -> None:
        buffer, before, pace = self.buffer, self.buffer.added, self._sole_source or self
        buffer.add(batch, streams)
        if buffer.added >= pace.learning_starts:
            before = max(before, pace.learning_starts - 1)
            rounds = buffer.added // pace.train_freq - before // pace.train_freq
            each = pace.train_freq if pace.gradient_steps == -1 else pace.gradient_steps
            self._due += rounds * each

    def batches(self) -> Iterable[Batch]:
        while self._due:
            self._due -= 1
            storage = self._mirror(self.buffer, self.sampler) if self._mirror else self.buffer
            if not isinstance(batch := self.sampler.sample(storage), Batch):
                raise checks.UsageTypeError(
                    f"{checks.name_of(self.sampler)}.sample must return a Batch, such as "
                    f"storage[rows], and gave {type(batch).__name__}."
                )
            yield batch

    def cut(self, streams: Streams | None = None) -> None:
        self.buffer.cut(streams)

    def reprioritize(self, batch: Batch, errors: np.ndarray | Tensor) -> None:
        if hasattr(self.sampler, "reprioritize"):
            self.sampler.reprioritize(batch.indices, errors)

    def _load_state(self, saved: Saved) -> None:
        super()._load_state(saved)
        if not (isinstance(self._due, int | np.integer) and 0 <= self._due < 10**9):
            raise UsageError(f"The saved replay is damaged: it owes {self._due!r:.40} updates.")


@stored(streams="_streams", steps="_steps", cuts="_cuts", extra=["followers", "latest"])
class Rollout(Follower, AbstractTrajectory):
    """On-policy experience: one batch of `n_steps` for each lane and seat, used once."""

    _unsaved = ("n_steps", "_open", "_previous", "_size", "_last_streams")
    n_steps = SameAsSetting()

    def __init__(self, n_steps: int) -> None:
        self.n_steps = limits.within("n_steps", checks.count("n_steps", n_steps), limits.BATCH_SIZE)
        self._streams: set[Hashable] = set()
        self._last_streams: Streams | None = None
        self._clear()

    def _clear(self) -> None:
        self._steps: list[Batch] = []
        self._previous: list[Any] = []  # For each step, the rows that its rows continue.
        self._cuts: list[int] = []
        self._size, self._open = 0, Links()

    def __len__(self) -> int:
        return self._size

    def pre_experiment(self, env: AbstractEnv) -> None:
        for name in vars(self).keys() & {"sampler", "buffer"} if type(self) is Rollout else ():
            raise UsageError(f"A Rollout is used whole, so its {name} has no use. Leave it out.")
        players = env.players() if has_players(env) else [None]
        space = env.state_space(players[0]) if has_players(env) else env.state_space()
        rows = self.n_steps * len(players) * (env.n if isinstance(env, VectorEnv) else 1)
        require_room_for_batch(space, rows, "Lower n_steps, or use fewer lanes.")

    def push(self, batch: Batch, streams: Streams) -> None:
        self._steps.append(batch)
        if streams is not self._last_streams or type(streams) is not tuple:
            self._streams.update(streams)
            self._last_streams = streams
        ended = batch.terminated | batch.truncated
        self._previous.append(self._open.link(streams, self._size, ended))
        self._size += len(ended)

    def _followers(self) -> np.ndarray:
        return _inverse(np.concatenate([[-1], *self._previous]).astype(np.int64)[1:])

    def batches(self) -> Iterator[Batch]:
        if self._streams and self._size >= (self._sole_source or self).n_steps * len(self._streams):
            batch = Batch.join(self._steps)
            batch.truncated[self._cuts] = True
            batch.followers = self._followers()
            self._clear()
            yield batch

    def cut(self, streams: Streams | None = None) -> None:
        self._cuts += self._open.close(streams)
        if streams is None:  # The next run may have other lanes.
            self._streams, self._last_streams = set(), None

    def _state_to_save(self) -> dict[str, Any]:
        # It is saved as a few arrays, not thousands.
        self._steps = self._steps and [Batch.join(self._steps).map(to_numpy)]
        links = {"followers": self._followers().tolist(), "latest": self._open.latest()}
        return super()._state_to_save() | links

    def _load_state(self, saved: Saved) -> None:
        followers = np.array(saved.take("followers"), np.int64)
        self._previous, self._size = [_inverse(followers)], len(followers)
        self._open, self._last_streams = Links(saved.take("latest")), None
        super()._load_state(saved)


def _inverse(links: np.ndarray) -> np.ndarray:
    """For each row, the row that links to it, or -1."""
    inverse = np.full(len(links) + 1, -1)  # The last entry takes the links to no row.
    inverse[links] = np.arange(len(links))
    return inverse[:-1]


@stored(ready="_ready", held="_held")
class OneStep(AbstractTrajectory):
    """Hands each transition to the learner once, as it comes.

    Args:
        with_next_action: Hold a transition until the next action is known, as SARSA needs. The
            last one of an episode has none, so its `next_actions` is None.
    """

    _unsaved = ("with_next_action",)

    def __init__(self, with_next_action: bool = False) -> None:
        self.with_next_action = with_next_action
        self._ready: list[Batch] = []
        self._held: dict[Hashable, Batch] = {}

    def push(self, batch: Batch, streams: Streams) -> None:
        if not self.with_next_action:
            self._ready.append(batch)
            return
        for index, stream in enumerate(streams):
            row = batch if len(streams) == 1 else batch[index : index + 1]
            if (held := self._held.pop(stream, None)) is not None:
                self._ready.append(dataclasses.replace(held, next_actions=row.actions))
            if row.terminated[0] or row.truncated[0]:
                self._ready.append(row)
            else:
                self._held[stream] = row

    def batches(self) -> Iterable[Batch]:
        ready, self._ready = self._ready, []
        return ready

    def cut(self, streams: Streams | None = None) -> None:
        for stream in list(self._held) if streams is None else streams:
            if (held := self._held.pop(stream, None)) is not None:
                self._ready.append(dataclasses.replace(held, truncated=np.ones(1, bool)))
