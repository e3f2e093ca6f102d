"""The `Evaluate` hook."""

from __future__ import annotations

import contextlib
import functools
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from rlcore._base import checks, files, seeds
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._base.files import PathLike
from rlcore._persist.names import stored
from rlcore._persist.state import Saved
from rlcore._runner import dispatch, nesting
from rlcore._runner.episodes import EVALUATION_LIMIT
from rlcore.core.context import as_number, current_run, is_replaying
from rlcore.core.hook import AbstractHook, HookLike, check_hook, flatten, walk
from rlcore.core.policy import AbstractPolicy, AgentLike
from rlcore.core.stages import call_with_optional, check_optional, check_parameters
from rlcore.core.stop import AbstractStopCondition, require_player
from rlcore.envs.adapters.adapt import EnvLike, as_env
from rlcore.envs.adapters.foreign import NotRestoredError
from rlcore.envs.base import (
    AbstractEnv,
    Player,
    PlayerView,
    known_player,
    seat_of,
    steps_taken,
)
from rlcore.evaluation import Evaluation, evaluate
from rlcore.hooks.evaluating.history import EvaluationRecord, Leader, packed, unpacked
from rlcore.hooks.evaluating.keeping import BestAgentFile, content_of, saver_of
from rlcore.hooks.evaluating.names import prefix_for
from rlcore.hooks.evaluating.same_episodes import SameEpisodes
from rlcore.hooks.evaluating.stops import Scores, plateau, reaches
from rlcore.hooks.evaluating.trial import try_out
from rlcore.hooks.loggers.base import success_in, with_player


@stored(
    "env",
    "score",
    steps="_steps",
    evaluated_at="_evaluated_at",
    first_seed="_first_seed",
    extra=["history", "kept", "builder", "watchers"],
)
class Evaluate(AbstractHook):
    """Evaluates the agent every so many steps, without changing its training.

    It logs `eval/return`, `eval/return_std`, `eval/length` and `eval/score`; and `eval/success`, if
    the episodes end with `is_success` in their info.

    Args:
        env: Where to play. By default, a fresh copy of the run's env each time.
        every: The env steps between two evaluations.
        episodes: The episodes in each.
        keep_best: A path, to which `agent.save` writes the agent whenever its score is the best.
            Every evaluation then plays the same episodes, so that luck doesn't choose.
        agent: Builds what is evaluated, such as a line-up, from the run's agent or from nothing.
        score: Maps the result of `evaluate` to a number. By default, the mean return.
        player: Whose return counts, in an env with several players.
        greedy: False keeps the agent's exploration or sampling.
        max_episode_steps: Longer episodes are truncated.
        name: Makes the logged names `eval/<name>/return` and so on. Of several unnamed hooks, the
            second goes by "2".
        seed: Makes every evaluation play the same episodes, whatever the run's seed.
        hook: Watches the episodes, as `RecordVideo` does.
        at_start: Also evaluate before the first step.
        at_end: Also evaluate when the run stops, unless its last step has just been evaluated.

    Attributes:
        history: An `EvaluationRecord` for each evaluation.
    """

    batched = True
    _unsaved = (
        "every",
        "episodes",
        "keep_best",
        "agent",
        "player",
        "greedy",
        "max_episode_steps",
        "history",
        "_running",
        "_given_name",
        "_given_seed",
        "_given_hooks",
        "_at_start",
        "_at_end",
        "_leader",
        "_keeper",
    )

    def __init__(
        self,
        env: EnvLike | None = None,
        every: int = 10_000,
        episodes: int = 10,
        keep_best: PathLike | None = None,
        agent: Callable[..., Any] | AbstractPolicy | None = None,
        score: Callable[[Evaluation], float] | None = None,
        *,
        player: Player = None,
        greedy: bool = True,
        max_episode_steps: int = EVALUATION_LIMIT,
        name: str | None = None,
        seed: int | None = None,
        hook: HookLike = None,
        at_start: bool = False,
        at_end: bool = False,
    ) -> None:
        if isinstance(env, int):
            raise UsageTypeError(f"Evaluate takes an env first. Write Evaluate(every={env}).")
        self.env = None if env is None else as_env(env)
        self.every = checks.count("every", every)
        self.episodes = checks.count("episodes", episodes)
        self.max_episode_steps = checks.count("max_episode_steps", max_episode_steps)
        if agent is not None and not isinstance(agent, AbstractPolicy):
            check_optional(agent, "Evaluate's agent", ["agent"])
        if score is not None:
            checks.function("score", score, "from an evaluation's result to a number")
            check_parameters(score, "Evaluate's score", ["result"])
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise UsageError(f'Evaluate\'s name must be some text, such as "hard", got {name!r}.')
        # A subclass may be using `name`, `seed` or `hook` for something of its own.
        self._given_name, self._given_hooks = name, flatten(hook)
        self._given_seed = None if seed is None else checks.count("seed", seed, minimum=0)
        self._at_start, self._at_end = at_start, at_end
        self._first_seed: int | None = None
        self.keep_best, self.agent, self.score = keep_best, agent, score
        self.player, self.greedy = player, greedy
        self.history: list[EvaluationRecord] = []
        self._steps = self._evaluated_at = 0
        self._running = False
        self._leader, self._keeper = Leader(), BestAgentFile()

    @property
    def best(self) -> EvaluationRecord | None:
        """The first record with the top score, or None."""
        return self._leader.of(self.history)

    def plateau(self, patience: int, delta: float = 0) -> AbstractStopCondition:
        """Stops after `patience` scores in a row that don't beat the best by more than `delta`."""
        return plateau(self._for_stops(), patience, delta)

    def reaches(self, score: float) -> AbstractStopCondition:
        """Stops once an evaluation scores at least `score`."""
        return reaches(self._for_stops(), score)

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        test_env, player = self._env_and_player(env)
        if player is not None:
            known_player(test_env, player)
        if path := self._best_path():
            self._require_score(env, "keep_best")
            saver_of(agent)
            files.require_writable(path)
            self._warn_if_shared(path)
        with seeds.globals_kept():  # An env that can't be copied fails now, not an hour in.
            nesting.env_to_play(test_env, current_run())
            try_out(lambda: self._evaluated(agent), self.agent, test_env, self.greedy, repr(self))
        run = current_run()
        prefix_for(self, self._given_name, run)
        nesting.require_idle(walk(self._given_hooks), run)
        for hook in walk(self._given_hooks):
            check_hook(hook)
        for hook in self._given_hooks if self.env is not None else ():
            dispatch.require_lane_safety(hook, test_env)
        if self._at_start:
            run.on_start(functools.partial(self._evaluate_at_start, agent, env))
        if self._at_end:
            # This runs after the last checkpoint, so a longer run that resumes there has no record
            # of it.
            run.on_exit(functools.partial(self._evaluate_at_end, agent, env), early=True)
        self._running = True

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._steps += steps_taken(env)
        if self._steps // self.every > self._evaluated_at // self.every:
            self._evaluate_now(agent, env)

    def post_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._running = False
        if path := self._best_path():
            self._keeper.catch_up(path)

    def _warn_if_shared(self, path: Path) -> None:
        hooks = (hook for hook in walk(current_run().hooks) if isinstance(hook, Evaluate))
        paths = (hook._best_path() for hook in hooks if hook is not self)
        if any(other and other.resolve() == path.resolve() for other in paths):
            warnings.warn(
                f"Several Evaluate hooks keep their best agent in {path}, so each overwrites the "
                "others'. Give each its own keep_best.",
                stacklevel=2,
            )

    def _evaluate_at_start(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if not current_run().step:
            self._evaluate_now(agent, env)

    def _evaluate_at_end(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        is_fresh = self.history and self.history[-1].step == self._steps
        if current_run().error is None and not is_fresh:
            self._evaluate_now(agent, env)

    def _evaluate_now(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        with seeds.globals_kept():  # `agent` and `score` are the user's code too.
            self._evaluate(agent, env)

    def _seeds(self) -> tuple[int, int | None]:
        """Return this evaluation's own seed, and the seed that all evaluations share, if any."""
        # The count makes the seeds differ when the hook is used in several runs with one seed.
        own = seeds.derive(current_run().next_seed(), seeds.Stream.NESTED, len(self.history))
        if not self.history:
            self._first_seed = own
        if self._given_seed is not None or self.keep_best is None:
            return own, self._given_seed
        return own, self._first_seed

    def _for_stops(self) -> Scores:
        return Scores(self, self._is_running, self._require_score)

    def _is_running(self) -> bool:
        return self._running

    def _evaluated(self, agent: AbstractPolicy) -> AgentLike:
        if self.agent is None or isinstance(self.agent, AbstractPolicy):
            return agent if self.agent is None else self.agent
        built: AgentLike = call_with_optional(self.agent, agent)
        return built

    def _env_and_player(self, env: AbstractEnv) -> tuple[Any, Player]:
        """Where to play, and whose return counts. In a `MultiAgentHook`, `env` is a view."""
        seated = seat_of(env)[1]
        test_env = (
            self.env
            if self.env is not None
            else env
            if seated is None
            else cast(PlayerView, env).game
        )
        if not isinstance(test_env, AbstractEnv):
            raise UsageError("This run has no env to copy. Pass one: Evaluate(env).")
        return test_env, seated if self.player is None and test_env.players() else self.player

    def _require_score(self, env: AbstractEnv, who: str) -> None:
        if self.score is None:
            require_player(*self._env_and_player(env), f"Evaluate's {who}")

    def _best_path(self) -> Path | None:
        return None if self.keep_best is None else files.as_path("keep_best", self.keep_best)

    def _evaluate(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        test_env, player = self._env_and_player(env)
        evaluated, run = self._evaluated(agent), current_run()
        own, shared = self._seeds()
        result = evaluate(
            evaluated,
            test_env,
            self.episodes,
            seed=own if shared is None else shared,
            greedy=self.greedy,
            max_episode_steps=self.max_episode_steps,
            player=player,
            hook=[self._given_hooks, None if shared is None else SameEpisodes(shared)],
        )
        if len(result.lengths) < self.episodes:  # It was interrupted, so it is still due.
            return
        score = None if isinstance(result.mean, dict) else result.mean
        if self.score is not None:
            score = as_number("eval/score", self.score(result))
        record = EvaluationRecord(
            self._steps, score, result.mean, result.std, result.returns, result.lengths
        )
        self.history.append(record)
        self._evaluated_at = self._steps
        if (path := self._best_path()) and not run.replaying:
            self._keeper.keep(agent, path) if self.best is record else self._keeper.catch_up(path)
        prefix = prefix_for(self, self._given_name, run)
        for name, value in (("return", record.mean), ("return_std", record.std)):
            for owner, number in (value if isinstance(value, dict) else {None: value}).items():
                run.log(with_player(f"{prefix}/{name}", owner), number)
        run.log(f"{prefix}/length", statistics.fmean(record.lengths))
        for owner, rate in _success_rates(result).items():
            run.log(with_player(f"{prefix}/success", owner), rate)
        if score is not None:
            run.log(f"{prefix}/score", score)

    def _state_to_save(self) -> dict[str, Any]:
        kept = None
        if self.best is not None and (path := self._best_path()):
            self._keeper.catch_up(path)
            kept = content_of(path)  # A later evaluation may overwrite it before the run is killed.
        builder = None if isinstance(self.agent, AbstractPolicy) else self.agent
        own = {"history": packed(self.history), "kept": kept, "builder": builder}
        return super()._state_to_save() | own | {"watchers": list(self._given_hooks)}

    def _load_state(self, saved: Saved) -> None:
        kept, env = saved.take("kept"), saved.split("env")
        self.history[:] = unpacked(saved.take("history"))
        saved.take("watchers", list(self._given_hooks))
        if self.env is not None and env.peek("env") is not None:
            with contextlib.suppress(NotRestoredError):  # It is reset before it is next used.
                super()._load_state(env)
        builder = saved.take("builder", self.agent)
        if builder is not None and self.agent is not None:
            self.agent = builder
        super()._load_state(saved)
        if kept and (path := self._best_path()) and not is_replaying():
            self._keeper.put_back(kept, path)

    def __repr__(self) -> str:
        name = f", name={self._given_name!r}" if self._given_name else ""
        return f"Evaluate(every={self.every}, episodes={self.episodes}{name})"


def _success_rates(result: Evaluation) -> dict[Player, float]:
    """Compute the success rates, by player or under None.

    If any episode's info has `is_success`, an episode without it counts as a failure.
    """
    rates = {}
    for player in result.returns if isinstance(result.returns, dict) else [None]:
        found = [success_in(info if player is None else info[player]) for info in result.infos]
        if any(success is not None for success in found):
            rates[player] = statistics.fmean(success or 0.0 for success in found)
    return rates
