"""`League`: self-play against a pool of earlier selves."""

from __future__ import annotations

import statistics
from typing import Any

import numpy as np

from rlcore._base import checks, seeds
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._base.files import PathLike
from rlcore._persist.names import stored
from rlcore._runner.players import MultiAgentPolicy
from rlcore.core.context import active, current_run
from rlcore.core.policy import AbstractPolicy, as_policy
from rlcore.envs.base import AbstractEnv, Player, PlayerView, seat_of, steps_taken
from rlcore.games.search import Search
from rlcore.games.tournaments import expected_score, score_of

_MIRROR_SHARE = 1 / 3
_MEMORY = 0.02  # The weight of the latest game in a snapshot's record.
_ELO_STEP = 2.0
_LOG_GAMES = 20


@stored("policy", "elo", "record", "step")
class Rival:
    """A snapshot in the pool.

    Attributes:
        elo: The agent's rating when it was taken.
        step: The league's step then.
        record: Its recent share of the points against the agent, from 0 to 1.
    """

    def __init__(self, policy: AbstractPolicy, elo: float, step: int) -> None:
        self.policy, self.elo, self.step, self.record = policy, elo, step, 0.5

    def __repr__(self) -> str:
        return f"Rival(step={self.step}, elo={self.elo:.0f}, record={self.record:.2f})"


@stored("agent", "pool", "elo", steps="_steps", games="_games", due="_due", matches="_matches")
class League(MultiAgentPolicy):
    """Trains `agent` against itself and its snapshots, favouring those that beat it.

    In a third of the games it holds every seat. In the others it takes one at random, and a
    snapshot the rest. It logs `league/elo` at each snapshot, and after every twentieth game against
    one. Evaluating or saving a league evaluates or saves its agent.

    Args:
        agent: The agent that learns.
        every: The env steps between two snapshots. The first is taken at the start.
        size: How many to keep. The one that the agent beats most makes way for a new one.

    Attributes:
        pool: A `Rival` for each snapshot, oldest first.
        elo: The agent's rating, where that of its first snapshot is 0.
    """

    _unsaved = ("every", "size")

    def __init__(self, agent: AbstractPolicy, every: int = 10_000, size: int = 8) -> None:
        if not isinstance(agent, AbstractPolicy) or isinstance(agent, MultiAgentPolicy):
            raise UsageTypeError(f"League takes the one agent that is to learn, not {agent!r}.")
        if isinstance(agent, Search):
            raise UsageTypeError(
                f"{agent!r} is a search, and a league trains and saves an agent. Give League the "
                "agent, and search with it afterwards."
            )
        self.agent: Any = as_policy(agent)
        self.every, self.size = checks.count("every", every), checks.count("size", size)
        self.pool: list[Rival] = []
        self.elo = 0.0
        self._steps = self._games = self._due = 0
        self._matches: dict[int, tuple[Player, Rival]] = {}  # By lane: agent's seat, rival.
        super().__init__(self._line_up)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self.rng = np.random.default_rng(seeds.derive(seed, seeds.Stream.POLICY))
        self._seed_next(self.agent)

    def pre_experiment(self, env: AbstractEnv) -> None:
        if isinstance(env, PlayerView):
            raise UsageError(f"{self!r} picks the seats itself. Pass it to run, or seat its agent.")
        super().pre_experiment(env)
        self._welcome(dict.fromkeys(env.players(), self.agent), env)

    def _line_up(self, env: AbstractEnv) -> dict[Player, AbstractPolicy]:
        if self._steps >= self._due:
            self._take_snapshot()
        players, lane = env.players(), seat_of(env)[0]
        if self.rng.random() < _MIRROR_SHARE:
            self._matches.pop(lane, None)
            return dict.fromkeys(players, self.agent)
        # Prioritised fictitious self-play (Vinyals et al. 2019). Every rival keeps some chance.
        bounds = np.cumsum([rival.record**2 + 0.01 for rival in self.pool])
        rival = self.pool[int(bounds.searchsorted(self.rng.random() * bounds[-1]))]
        own = players[int(self.rng.integers(len(players)))]
        self._matches[lane] = own, rival
        return dict.fromkeys(players, rival.policy) | {own: self.agent}

    def _take_snapshot(self) -> None:
        while len(self.pool) >= self.size:
            self.pool.remove(min(self.pool, key=lambda rival: rival.record))
        self.pool.append(Rival(self.agent.snapshot(greedy=False), self.elo, self._steps))
        self._due = (self._steps // self.every + 1) * self.every
        if active.run is not None:
            active.run.log("league/elo", self.elo)

    def post_act(self, env: AbstractEnv) -> None:
        super().post_act(env)
        self._steps += steps_taken(env)

    def post_episode(self, env: AbstractEnv) -> None:
        super().post_episode(env)
        if (match := self._matches.pop(lane := seat_of(env)[0], None)) is None:
            return
        (own, rival), returns = match, current_run().episode_in(lane).total_reward
        others = [total for player, total in returns.items() if player != own] or [returns[own]]
        score = score_of(returns[own], statistics.fmean(others))
        rival.record += _MEMORY * (1 - score - rival.record)
        self.elo += _ELO_STEP * (score - expected_score(self.elo, rival.elo))
        self._games += 1
        if not self._games % _LOG_GAMES:
            current_run().log("league/elo", self.elo)

    def _learning_agents(self) -> list[AbstractPolicy]:
        return [self.agent] if "_regulars" in vars(self) else []

    def _picker(self) -> object:
        return {}  # Its line-ups hold only the agent and the pool, which it stores itself.

    def for_evaluation(self, greedy: bool = True) -> Any:
        return self.agent.for_evaluation(greedy=greedy)

    def snapshot(self, greedy: bool = True) -> Any:
        return self.agent.snapshot(greedy)

    def prob(self, env: AbstractEnv) -> Any:
        """The agent's chance of each action."""
        return self.agent.prob(env)

    def save(self, path: PathLike) -> None:
        """Save the agent. A `Checkpoint` keeps the pool too."""
        if not hasattr(self.agent, "save"):
            raise UsageError(f"{self.agent!r} has no save(path). Use a Checkpoint.")
        self.agent.save(path)

    def __getattr__(self, name: str) -> Any:
        if name in ("predict", "action_values", "value", "controller", "export"):
            return getattr(self.agent, name)
        return self.agent.settings if name == "settings" else super().__getattr__(name)  # type: ignore[misc]

    def __repr__(self) -> str:
        return f"League({self.agent!r}, every={self.every}, size={self.size})"
