"""Stepping an env for the loop: the checks on each step, and the count of episodes."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Discrete

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore._persist.names import is_ours, stored
from rlcore._persist.state import Stateful
from rlcore._persist.values import is_tensor
from rlcore.core.context import Episode, Run
from rlcore.envs.base import (
    AbstractEnv,
    Player,
    advance,
    ask,
    begin,
    has_players,
    is_masked,
    ledger_of,
    movers_of,
    steps_taken,
    written_act,
)
from rlcore.envs.ledger import as_reward
from rlcore.envs.queries import per_player, require_legal, require_methods, seats
from rlcore.envs.vector.base import (
    VectorEnv,
    backend_of,
    batch_of,
    columns_of,
    latest_batch,
    reread_ends,
    restore_batch,
    truncate_lanes,
)
from rlcore.envs.vector.batch import LaneBatch
from rlcore.envs.vector.legality import DeviceCheck, require_legal_batch
from rlcore.envs.wrapper import AbstractEnvWrapper

EVALUATION_LIMIT = 100_000
Ends = dict[Player, tuple[bool, bool]]
"""Whether each player has terminated, and whether it has been truncated."""
_INDICES = int, np.int64
_as_episode = functools.partial(tuple.__new__, Episode)  # It makes no Python call.


@stored("idle", "length", "total")
class Episodes(Stateful):
    """Drives a single-agent env.

    Attributes:
        idle: Whether some lane has no episode under way.
        ended: The lanes, as single envs, whose episodes ended on this step and that some part is
            waiting to hear of.
        unheard: The episode stages that no part has, for which no lane need be picked out.
    """

    _unsaved: ClassVar[tuple[str, ...]] = (
        "env",
        "run",
        "limit",
        "ended",
        "unheard",
        "_choices",
        "_is_checked",
        "_advance",
        "_ends",
        "_is_done",
    )

    def __init__(self, env: AbstractEnv, run: Run, limit: float) -> None:
        self.env, self.run, self.limit = env, run, limit
        self.idle = True
        self.ended: Sequence[AbstractEnv] = ()
        self.unheard: Collection[str] = ()
        self.length: Any = 0
        self.total: Any = 0.0
        self._choices: frozenset[int] = frozenset()  # The actions that need no check.
        self._is_checked = False
        self._ends: Ends | None = None  # How the latest episode ended.
        self._advance: Callable[[AbstractEnv, object], object] = advance
        self._is_done = env.is_done  # Looking it up through a layer takes as long as the call.

    def reset(self) -> Sequence[AbstractEnv]:
        """Reset what is idle, and return the lanes that have started an episode."""
        env = self.env
        begin(env)
        if not self._is_checked:
            self._is_checked = True
            require_methods(env)  # reset() is where `self.state = ...` is usually written.
            if not has_players(env):
                self._advance = (is_ours(type(env)) and written_act(env)) or advance
                if type(space := env.action_space()) is Discrete:
                    self._choices = frozenset(range(space.start, space.start + min(space.n, 1_000)))
        self.idle, self.length, self.total = False, 0, 0.0
        self._check_states()
        return (env,)

    def act(self, action: object) -> AbstractEnv:
        """Take a step. Return the env as the rest of this step should see it."""
        env, run = self.env, self.run
        if type(action) not in _INDICES or action not in self._choices or is_masked(env):
            require_legal(env, action)
        self._advance(env, action)
        run.step += 1
        self.length += 1
        self._collect()
        if self._is_done():
            return self._end()
        if self.length >= self.limit:
            self._warn_of_limit()
            return self._end(is_cut=True)
        run.finished = self.ended = ()
        return env

    def cut(self, env: AbstractEnv, is_due: object) -> AbstractEnv:
        """End the episodes that are due and still going, as truncated. Return what `act` would."""
        return self._end(is_cut=True) if is_due and not self.run.finished else env

    def decide(self, env: AbstractEnv) -> AbstractEnv:
        """Settle whether the episode has ended, since a `post_act` may have changed the env."""
        if not self.run.finished:
            return self._end() if self._is_done() else env
        if env is self.env and not self._is_done():  # If the run has cut it off, that stands.
            self.run.episodes -= 1
            self.run.finished, self.ended, self.idle = (), (), False
        return env

    def shown(self) -> AbstractEnv:
        """The env, with the end that it first showed here, whatever has been done to it since."""
        if not self.run.finished:
            return self.env
        now = _ends_of(self.env)
        if self._ends is None:
            self._ends = now if self._is_done() else _ends_of(self.env, is_cut=True)
        return self.env if now == self._ends else Ended(self.env, self._ends)

    def abandon(self) -> None:
        """Drop the episodes under way, so that new ones start."""
        self.idle = True

    def pause_ended(self) -> None:
        """Have the lanes that have just ended sit out until `abandon`, if the env lets them."""

    def _collect(self) -> None:
        reward = self.env.reward()
        if type(reward) is not float or reward - reward:  # Only inf and NaN leave a remainder.
            reward = self._checked(reward)
        self.total += reward
        if trees.has_nan(state := self.env.state()):
            raise self._not_finite("observation", state)

    def _check_states(self) -> None:
        if trees.has_nan(state := self.env.state()):
            raise self._not_finite("observation", state)

    def _checked(self, reward: object, where: str = "") -> float:
        number = as_reward(reward, self.env, where)
        if not math.isfinite(number):
            raise self._not_finite("reward", number, where)
        return number

    def _not_finite(self, what: str, value: object, where: str = "") -> UsageError:
        method = "state()" if what == "observation" else "reward()"
        return UsageError(
            f"{self.env!r} gave a NaN or infinite {what}{where} at step {self.run.step}: {value}. "
            f"Make its {method} return finite numbers."
        )

    def _end(self, is_cut: bool = False) -> AbstractEnv:
        self.run.episodes += 1
        self.run.finished = (_as_episode((0, self.length, self.total)),)
        self._ends = _ends_of(self.env, is_cut) if is_cut else None
        env = Ended(self.env, self._ends) if self._ends else self.env
        self.ended, self.idle = () if "post_episode" in self.unheard else (env,), True
        return env

    def _warn_of_limit(self) -> None:
        if self.limit == EVALUATION_LIMIT:
            warnings.warn(
                f"An evaluation episode of {self.env!r} was truncated at {EVALUATION_LIMIT:,} "
                "steps. Give the env a time limit with MaxTimeoutEnv, or pass max_episode_steps=.",
                stacklevel=2,
            )


class GameEpisodes(Episodes):
    """Drives a single env with several players."""

    def reset(self) -> Sequence[AbstractEnv]:
        started = super().reset()
        self.total = dict.fromkeys(self.env.players(), 0.0)
        return started

    def _collect(self) -> None:
        for player in self.total:
            self.total[player] += self._checked(self.env.reward(player), f" for player {player!r}")
        self._check_states()

    def _check_states(self) -> None:
        for player in movers_of(self.env):
            if trees.has_nan(state := self.env.state(player)):
                raise self._not_finite("observation", state, f" for player {player!r}")


@stored("waiting")
class LaneEpisodes(Episodes):
    """Drives a `VectorEnv`.

    Tensors are checked on their device. The flags of those checks are read once a step, with the
    rewards and the ends. Only if one is set are the checks made on the host, to name the fault.
    """

    env: VectorEnv
    _unsaved = ("_device_check", "_flags", "_planned_from")

    def __init__(self, env: VectorEnv, run: Run, limit: float) -> None:
        super().__init__(env, run, limit)
        self.waiting = np.ones(env.n, bool)
        self.length = np.zeros(env.n, int)
        self.total = {player: np.zeros(env.n) for player in env.players() or (None,)}
        self._device_check = DeviceCheck(env)
        self._flags: list[Any] = []
        self._planned_from: LaneBatch | None = None

    def reset(self) -> Sequence[AbstractEnv]:
        env = self.env
        env.reset(None if not self.run.step and self.waiting.all() else self.waiting)
        started = self.waiting & env.active
        self.waiting, started = self.waiting ^ started, started.nonzero()[0]
        self.idle = bool(np.count_nonzero(self.waiting))
        self.length[started] = 0
        for total in self.total.values():
            total[started] = 0.0
        self._check_states()
        # A policy that reads states on the host would meet a NaN before the step's flags are read.
        if self._flags and (self._planned_from is None or self._planned_from.has_read_states()):
            if any(self._flags):
                self._check_states(on_host=True)
        return self._views("pre_episode", started)

    def act(self, action: object) -> AbstractEnv:
        env, run = self.env, self.run
        before = self._planned_from = batch_of(env)
        taken = action
        if type(action) is not np.ndarray and self._device_check.covers(action):
            taken, flag = self._device_check(action)
            self._flags.append(flag)
        else:
            require_legal_batch(env, action)
        env.act(taken)
        run.step += (steps := steps_taken(env))
        self.length += 1 if steps == len(self.length) else env.active
        self._check_states()
        if self._flags:
            self._read_flags(before, action)
        self._collect()
        run.finished = self.ended = ()
        self._end_lanes(env.is_done())
        if self.limit < math.inf and np.count_nonzero(is_due := self.length >= self.limit):
            if self._going(is_due).any():
                self._warn_of_limit()
                self.cut(env, is_due)
        return env

    def cut(self, env: AbstractEnv, is_due: object) -> AbstractEnv:
        if is_due is not False and (lanes := self._going(is_due)).any():
            truncate_lanes(self.env, lanes)
            self._end_lanes(self.env.is_done())
        return env

    def decide(self, env: AbstractEnv) -> AbstractEnv:
        before = latest_batch(self.env)
        reread_ends(self.env)
        if latest_batch(self.env) is not before:
            self.run.episodes -= len(self.run.finished)
            self.waiting[[episode.lane for episode in self.run.finished]] = False
            self.run.finished, self.ended, self.idle = (), (), bool(self.waiting.any())
            self._end_lanes(self.env.is_done())
        return env

    def shown(self) -> AbstractEnv:
        return self.env  # Lanes show the ends in their batch, which only the runner reads again.

    def _going(self, marked: object) -> np.ndarray:
        """Those of the marked lanes whose episodes have not ended."""
        if np.shape(marked := np.asarray(marked, bool)) not in ((), (self.env.n,)):
            raise UsageError(
                f"A batched reset condition must answer once, or for each of the {self.env.n} "
                f"lanes, and gave {marked}."
            )
        going: np.ndarray = marked & self.env.active & ~self.env.is_done()
        return going

    def _end_lanes(self, done: np.ndarray) -> None:
        done = done & self.env.active  # A paused lane goes on showing its end.
        if not len(lanes := done.nonzero()[0]):
            return
        totals: Any = {player: total[lanes].tolist() for player, total in self.total.items()}
        if None not in totals:
            totals[None] = [
                dict(zip(totals, row, strict=True)) for row in zip(*totals.values(), strict=True)
            ]
        rows = zip(lanes.tolist(), self.length[lanes].tolist(), totals[None], strict=True)
        self.run.episodes += len(lanes) - len(self.run.finished)
        self.run.finished = tuple(map(_as_episode, rows))
        self.ended = self._views("post_episode", lanes)
        self.waiting, self.idle = self.waiting | done, True

    def _views(self, stage: str, lanes: np.ndarray) -> Sequence[AbstractEnv]:
        return () if stage in self.unheard else list(map(self.env.__getitem__, lanes.tolist()))

    def abandon(self) -> None:
        self.idle, self.waiting = True, np.ones(self.env.n, bool)
        if (backend := backend_of(self.env)).can_pause:
            backend.set_active(self.waiting.copy())

    def pause_ended(self) -> None:
        if (backend := backend_of(self.env)).can_pause:
            backend.set_active(self.env.active & ~self.waiting)
            self.idle, self.waiting = False, np.zeros(self.env.n, bool)

    def _collect(self) -> None:
        for player, columns in columns_of(self.env).items():
            rewards = columns.reward
            if not trees.is_finite(rewards):
                for lane, reward in enumerate(rewards):
                    self._checked(reward, f" in lane {lane}")
            self.total[player] += rewards

    def _check_states(self, on_host: bool = False) -> None:
        batch = batch_of(self.env)
        for columns in (batch.on_host if on_host else batch.columns).values():
            states = columns.state
            if batch.has_tensors:
                tensors = filter(is_tensor, trees.leaves(states))
                self._flags += [x.isnan().any()[None] for x in tensors if x.is_floating_point()]
            if trees.has_nan(states):
                lane = next(i for i in range(self.env.n) if trees.has_nan(trees.take(states, i)))
                raise self._not_finite("observation", trees.take(states, lane), f" in lane {lane}")

    def _read_flags(self, before: LaneBatch, action: object) -> None:
        env, after = self.env, batch_of(self.env)
        flags, self._flags = self._flags, []
        if after.read_outcomes(flags):
            try:
                restore_batch(env, before)
                self._check_states(on_host=True)
                require_legal_batch(env, action)
            finally:
                restore_batch(env, after)
            self._check_states(on_host=True)


def _ends_of(env: AbstractEnv, is_cut: bool = False) -> Ends:
    if not env._multiplayer:  # It is asked twice an episode, which tells in short ones.
        return {None: (bool(env.is_terminated()), is_cut or bool(env.is_truncated()))}
    return {
        player: (
            bool(ask(env.is_terminated, player)),
            is_cut or bool(ask(env.is_truncated, player)),
        )
        for player in seats(env)
    }


@stored(tag="Truncated")
class Ended(AbstractEnvWrapper):
    """An env whose episode the run counts as ended, although the env itself does not say so.

    The run has cut the episode off, or a hook has changed the env since it ended.
    """

    _unsaved = ("_ends",)

    def __init__(self, env: AbstractEnv, ends: Ends) -> None:
        super().__init__(env)
        self._ends = ends

    def reset(self) -> None:  # A nested run resets its copy of a wrapper round this.
        self._ends = {}
        self.env.reset()

    @per_player
    def is_terminated(self, player: Player) -> Any:
        return self._ends[player][0] if self._ends else ask(self.env.is_terminated, player)

    @per_player
    def is_truncated(self, player: Player) -> Any:
        return self._ends[player][1] if self._ends else ask(self.env.is_truncated, player)

    def __repr__(self) -> str:
        return repr(self.env)

    @property
    def _ledger(self) -> Any:
        return ledger_of(self.env)


def episodes_of(run: Run, limit: float) -> Episodes:
    """The driver for the run's kind of env. Episodes are truncated at `limit` steps."""
    if isinstance(run.env, VectorEnv):
        return LaneEpisodes(run.env, run, limit)
    return (GameEpisodes if run.traits.players else Episodes)(run.env, run, limit)
