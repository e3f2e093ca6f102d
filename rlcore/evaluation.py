"""`evaluate`: play some episodes without learning, and report their returns."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlcore._base import checks, seeds
from rlcore._persist import nodes
from rlcore._persist.capturing import capture
from rlcore._runner.episodes import EVALUATION_LIMIT
from rlcore._runner.session import PlaySession
from rlcore.core.context import current_run
from rlcore.core.hook import AbstractHook, HookLike
from rlcore.core.policy import AbstractPolicy, AgentLike
from rlcore.core.stop import AbstractStopCondition, Condition
from rlcore.envs.adapters import entropy
from rlcore.envs.adapters.adapt import EnvLike
from rlcore.envs.base import AbstractEnv, Player, ask, known_player, layers_of, seat_of
from rlcore.envs.vector.base import VectorEnv, backend_of
from rlcore.loop import play


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns. Its lists are in the order in which the episodes were started.

    With several players and no `player=`, `returns`, `mean` and `std` are dicts by player.

    Attributes:
        returns: Each episode's total reward.
        lengths: Each episode's number of steps.
        infos: Each episode's last `info()`.
    """

    returns: Any
    lengths: list[int]
    infos: list[Any] = dataclasses.field(repr=False)

    @property
    def mean(self) -> Any:
        """The mean return; NaN if an enclosing run's stop came before any episode ended."""
        return self._summary(np.mean)

    @property
    def std(self) -> Any:
        """The standard deviation of the returns."""
        return self._summary(np.std)

    def _summary(self, statistic: Callable[[Any], Any]) -> Any:
        def of(returns: list[float]) -> float:
            return float(statistic(returns)) if returns else math.nan

        if isinstance(self.returns, dict):
            return {player: of(returns) for player, returns in self.returns.items()}
        return of(self.returns)


def evaluate(
    agent: AgentLike,
    env: EnvLike,
    episodes: int = 10,
    *,
    seed: int | None = None,
    greedy: bool = True,
    max_episode_steps: int = EVALUATION_LIMIT,
    player: Player = None,
    hook: HookLike = None,
) -> Evaluation:
    """Play `episodes` episodes without changing the agent. It is safe inside a run's hook.

    Args:
        agent: As for `run`.
        env: As for `run`. Each lane plays an equal share, so short episodes are not favoured.
        episodes: How many to play.
        seed: Fixes the episodes. Each gets a seed of its own, so every policy meets the same ones.
            Outside a run, the env is reseeded afterwards, so that training doesn't repeat itself.
        greedy: False keeps the agent's exploration or sampling.
        max_episode_steps: Longer episodes are truncated.
        player: Whose returns to report, in an env with several players.
        hook: Watches the episodes, as `RecordVideo` does.
    """
    limit = checks.count("max_episode_steps", max_episode_steps)
    return play_episodes(agent, env, episodes, seed, greedy, limit, player, hook)


def play_episodes(
    agent: AgentLike,
    env: EnvLike,
    episodes: int,
    seed: int | None,
    greedy: bool,
    limit: int,
    player: Player = None,
    hook: HookLike = None,
    reset_condition: Condition | None = None,
    log_prefix: str | None = None,
) -> Evaluation:
    """`evaluate`, with episodes that a reset condition may end, and a prefix for what they log."""
    rounds = _Rounds(checks.count("episodes", episodes), player)
    parts = agent, env, _HasAll(rounds), [rounds, hook]
    session = PlaySession(*parts, seed, False, greedy, limit, reset_condition=reset_condition)
    session.run.log_prefix = log_prefix or session.run.log_prefix
    with contextlib.ExitStack() as afterwards:
        if seed is not None:
            afterwards.enter_context(seeds.globals_kept())
            # Left with this seed, the env would show the same episodes after every evaluation.
            if session.run.parent is None:
                afterwards.callback(_reseeding(env, session, seed))
        play(session)
    return rounds.result()


def _reseeding(given: Any, session: PlaySession, seed: int) -> Callable[[], None]:
    """What gives the env a new seed, which follows from `seed` and from any that it had before."""
    # Another library's env takes a seed only in a reset, and its adapter does not outlast this.
    bare = None if isinstance(given, AbstractEnv) else getattr(given, "unwrapped", None)
    rng = getattr(session.env, "rng", None) if bare is None else getattr(bare, "np_random", None)
    older = entropy.generators_in([rng, bare])
    known = (each for each in older.values() if not entropy.is_unseeded(each))
    earlier = [nodes.fingerprint(capture(each)) for each in known]
    seed = seeds.derive(seed, seeds.Stream.NESTED, *earlier) // 2

    def reseed() -> None:
        if bare is None:
            session.env.seed(seed)
        elif not hasattr(bare, "num_envs"):  # A reset would wipe what the last episode left in it.
            made = (each for key, each in entropy.generators_in([bare]).items() if key not in older)
            seeds.restart(made, seed)
        elif session.run.error is None:
            bare.reset(seed=seed)  # Its wrappers would record another episode.

    return reseed


class _Rounds(AbstractHook):
    """Has the episodes played in rounds, and collects them.

    In a round each lane plays one episode, and all start together from newly seeded generators.
    So no episode depends on how another was played, even where the lanes share a generator.
    """

    batched = True

    def __init__(self, episodes: int, player: Player) -> None:
        self.episodes, self.player = episodes, player
        self.ended: dict[int, tuple[Any, int, Any]] = {}  # By the number of the episode.

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if self.player is not None:
            known_player(env, self.player)
        self.run = run = current_run()
        self.players = env.players() if self.player is None else ()
        self.round = range(0)  # The numbers of this round's episodes, by lane.
        self.sharing = [layer for layer in layers_of(env) if isinstance(layer, VectorEnv)]
        run.on_start(self._start_round)
        run.between_steps(self._after_step)
        run.on_exit(self._abandon_episodes, early=True)

    def pre_act(self, agent: AbstractPolicy, env: AbstractEnv, action: object) -> None:
        # A lane that has ended goes on drawing, which must not shift the other lanes' noise.
        for depth, layer in enumerate(self.sharing):
            if self.seed is not None and isinstance(vars(layer).get("rng"), np.random.Generator):
                vars(layer)["rng"] = np.random.default_rng([self.seed, depth, self.steps + 1])
        self.steps += 1

    def post_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        lane = seat_of(env)[0]
        if lane < len(self.round) and self.round[lane] not in self.ended:
            episode = self.run.episode_in(lane)
            info = {p: env.info(p) for p in self.players} or ask(env.info, self.player)
            outcome = episode.reward_of(self.player), episode.length, copy.copy(info)
            self.ended[self.round[lane]] = outcome

    def _after_step(self) -> None:
        if self.run.finished and not self.run.stopping:
            if len(self.ended) == self.round.stop:
                self._abandon_episodes()
                self._start_round()
            elif self.run.open_episodes is not None:
                self.run.open_episodes.pause_ended()

    def _abandon_episodes(self) -> None:
        if self.run.open_episodes is not None:
            self.run.open_episodes.abandon()

    def _start_round(self) -> None:
        env, first = self.run.env, self.round.stop
        self.round = range(first, min(first + (self.run.traits.lanes or 1), self.episodes))
        self.seed, self.steps = self._seed_of(first), 0
        if self.seed is None:
            return
        env.seed(self.seed)
        self.run.policy.seed(seeds.derive(self.seed, seeds.Stream.AGENT))
        seeds.seed_globals(self.seed)
        if isinstance(env, VectorEnv) and (backend := backend_of(env.unwrapped)).can_pause:
            # Separate envs each get their episode's seed, and so play what a single env would.
            for lane, number in enumerate(self.round):
                backend.call([lane], "seed", self._seed_of(number))

    def _seed_of(self, episode: int) -> int | None:
        if (seed := self.run.seed) is None or not episode:
            return seed
        return seeds.derive(seed, seeds.Stream.EPISODE, episode)

    def result(self) -> Evaluation:
        """The episodes that have ended."""
        outcomes = [self.ended[number] for number in sorted(self.ended)]
        returns, lengths, infos = map(
            list[Any], zip(*outcomes, strict=True) if outcomes else [()] * 3
        )
        by_player = {player: [each[player] for each in returns] for player in self.players}
        return Evaluation(by_player or returns, lengths, infos)


class _HasAll(AbstractStopCondition):
    batched = True
    _unsaved = ("_rounds",)

    def __init__(self, rounds: _Rounds) -> None:
        self._rounds = rounds

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> bool:
        return len(self._rounds.ended) == self._rounds.episodes

    def _share_done(self) -> float:
        return len(self._rounds.ended) / self._rounds.episodes
