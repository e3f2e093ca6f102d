"""`Evaluate`, which scores the agent while it trains."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from rlcore._base import checks, files, seeds
from rlcore._base.checks import MistakeError, UsageError, UsageTypeError
from rlcore._base.files import PathLike
from rlcore._persist import nodes, values
from rlcore._persist.copying import twins_with_variables
from rlcore._persist.names import is_library, stored
from rlcore._persist.state import ForResume, Saved, capture
from rlcore._runner import dispatch, nesting
from rlcore._runner.episodes import EVALUATION_LIMIT
from rlcore.core.context import Run, as_number, current_run, is_replaying, outwards
from rlcore.core.hook import AbstractHook, HookLike, check_hook, flatten, walk
from rlcore.core.policy import AbstractPolicy, AgentLike
from rlcore.core.stages import call_with_optional, check_optional, check_parameters, needs_arguments
from rlcore.core.stop import AbstractStopCondition, require_player
from rlcore.envs.adapters.adapt import EnvLike, as_env
from rlcore.envs.adapters.foreign import NotRestoredError
from rlcore.envs.base import (
    AbstractEnv,
    Player,
    PlayerView,
    ask,
    known_player,
    seat_of,
    steps_taken,
)
from rlcore.envs.vector.infos import entries_of
from rlcore.evaluation import Evaluation, play_episodes
from rlcore.hooks.best_agent import BestAgentFile, content_of, require_save
from rlcore.hooks.loggers.base import checked_keys, successes, warn_of_missing, with_player
from rlcore.hooks.score_stops import Plateau, Pruned, Reaches


@dataclasses.dataclass(frozen=True)
class EvaluationRecord:
    """One entry of `Evaluate.history`.

    For a game with neither `player=` nor `score=`, `score` is None. With no `player=`, `mean`,
    `std` and `returns` are dicts by player.
    """

    step: int
    score: Any
    mean: Any
    std: Any
    returns: Any
    lengths: list[int]


@dataclasses.dataclass
class _KeptAgent:
    """What a new agent must beat to be kept.

    Attributes:
        record: The evaluation that chose it.
        score: Its score on the task as it is now.
        outcome: A checksum of the episodes that gave that score.
        snapshot: A copy that can play them again, if one could be made.
        task: A checksum that changes when the task does.
    """

    record: EvaluationRecord
    score: float
    outcome: int
    snapshot: AbstractPolicy | None
    task: int | None = None


@stored(
    "env",
    "score",
    steps="_steps",
    evaluated_at="_evaluated_at",
    first_seed="_first_seed",
    extra=["history", "kept", "kept agent", "builder", "watchers"],
    optional=["kept agent"],
)
class Evaluate(AbstractHook):
    """Evaluates the agent every so many steps, without changing its training.

    It logs `eval/return`, `eval/return_std`, `eval/length` and `eval/score`; and `eval/success`, if
    the episodes end with `is_success` in their info.

    If `env` has other spaces than the run's, or `agent` is given, one move is tried before the
    first step, so that a misfit is refused at once.

    Args:
        env: Where to play. By default, a fresh copy of the run's env each time.
        every: The env steps between two evaluations.
        episodes: The episodes in each.
        keep_best: A path, to which `agent.save` writes the agent whenever it beats the kept one.
            Every evaluation then plays the same episodes, so that luck doesn't choose. If the
            task has changed, as under a curriculum, the kept agent plays them again.
        agent: Builds what is evaluated, such as a line-up, from the run's agent or from nothing.
        score: Maps the result of `evaluate` to a number. By default, the mean return.
        player: Whose return counts, in an env with several players.
        greedy: False keeps the agent's exploration or sampling.
        max_episode_steps: Longer episodes are truncated.
        name: Makes the logged names `eval/<name>/return` and so on, also for what is logged during
            its episodes. Of several unnamed hooks, the second goes by "2".
        seed: Makes every evaluation play the same episodes, whatever the run's seed.
        hook: Watches the episodes, as `RecordVideo` does.
        info_keys: Entries of each episode's last `info()`, whose means are logged as `eval/<key>`.
        at_start: Also evaluate before the first step.
        at_end: Also evaluate when the run stops, unless its last step has just been evaluated. It
            does so after a signal or a deadline too, but not after an error.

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
        "_options",
        "_log_prefix",
        "_kept_agent",
        "_file",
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
        info_keys: Iterable[str] = (),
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
        seed = None if seed is None else checks.count("seed", seed, minimum=0)
        keys = checked_keys(info_keys, "eval", ("return", "return_std", "length", "score"))
        self._options = _Options(name, seed, flatten(hook), keys, at_start, at_end)
        self.keep_best, self.agent, self.score = keep_best, agent, score
        self.player, self.greedy = player, greedy
        self.history: list[EvaluationRecord] = []
        self._steps = self._evaluated_at = 0
        self._first_seed: int | None = None
        self._log_prefix: str | None = None  # It has one only during a run.
        self._kept_agent: _KeptAgent | None = None
        self._file = BestAgentFile()

    @property
    def best(self) -> EvaluationRecord | None:
        """The kept agent's record; without `keep_best`, the first with the top score; or None."""
        if self._kept_agent is not None:
            return self._kept_agent.record
        return _first_best(self.history)

    def plateau(self, patience: int, delta: float = 0) -> AbstractStopCondition:
        """Stops after `patience` scores in a row that don't beat the best by more than `delta`."""
        return Plateau(self, patience, delta)

    def reaches(self, score: float) -> AbstractStopCondition:
        """Holds while the latest evaluation's score is at least `score`."""
        return Reaches(self, score)

    def pruned_by(self, trial: Any) -> AbstractStopCondition:
        """Reports each score to an Optuna trial, and stops once the trial should be pruned."""
        return Pruned(self, trial)

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        run, options = current_run(), self._options
        test_env, player = self._env_and_player(env)
        if player is not None:
            known_player(test_env, player)
        others = [h for r in outwards(run) for h in walk(r.hooks) if isinstance(h, Evaluate)]
        others = [hook for hook in others if hook is not self]
        if path := self._best_path():
            self._require_score(env, "keep_best")
            require_save(agent)
            files.require_writable(path)
            if path.resolve() in [p.resolve() for h in others if (p := h._best_path())]:
                raise UsageError(
                    f"Several Evaluate hooks would overwrite each other's best agent in {path}. "
                    "Give each its own keep_best."
                )
        with seeds.globals_kept():  # An env that can't be copied fails now, not an hour in.
            nesting.env_to_play(test_env, run)
            self._try_a_move(agent, test_env)
        nesting.require_idle(walk(options.hooks), run)
        for hook in walk(options.hooks):
            check_hook(hook)
        for hook in options.hooks if self.env is not None else ():
            dispatch.require_lane_safety(hook, test_env)
        self._log_prefix = _free_prefix(options.name, [hook._log_prefix for hook in others])
        run.on_start(functools.partial(self._at_start, agent, env))
        # This comes after the last checkpoint, so a longer run that resumes has no record of it.
        run.on_exit(functools.partial(self._at_end, agent, env), early=True)
        run.on_exit(self._end_run)

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._steps += steps_taken(env)
        if self._steps // self.every > self._evaluated_at // self.every:
            self._evaluate(agent, env)

    def _catch_up(self, steps: int, episodes: int) -> None:
        self._steps = self._evaluated_at = self._steps + steps

    def _at_start(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if self._options.at_start and not current_run().step:
            self._evaluate(agent, env)

    def _at_end(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        is_fresh = self.history and self.history[-1].step == self._steps
        if self._options.at_end and current_run().error is None and not is_fresh:
            self._evaluate(agent, env)
        if path := self._best_path():
            self._file.catch_up(path)

    def _end_run(self) -> None:
        self._log_prefix, seen, self._options.keys_seen = None, self._options.keys_seen, None
        if seen is not None and current_run().error is None:
            warn_of_missing(self, self._options.info_keys, seen)

    def _env_and_player(self, env: AbstractEnv) -> tuple[AbstractEnv, Player]:
        """Where to play, and whose return counts. In a `MultiAgentHook`, `env` is a view."""
        if (seated := seat_of(env)[1]) is not None:
            env = cast(PlayerView, env).game
        if not isinstance(test_env := env if self.env is None else self.env, AbstractEnv):
            raise UsageError("This run has no env to copy. Pass one: Evaluate(env).")
        return test_env, seated if self.player is None and test_env.players() else self.player

    def _require_score(self, env: AbstractEnv, who: str) -> None:
        if self.score is None:
            require_player(*self._env_and_player(env), f"Evaluate's {who}")

    def _best_path(self) -> Path | None:
        return None if self.keep_best is None else files.as_path("keep_best", self.keep_best)

    def _try_a_move(self, agent: AbstractPolicy, test_env: AbstractEnv) -> None:
        """Play a move for each player, unless the run's own steps will show that all fits."""
        run_env = current_run().env
        in_fit = not isinstance(run_env, AbstractEnv)
        differs = not in_fit and _spaces(test_env) != _spaces(run_env)
        if not (in_fit or differs or self.agent is not None) or not _can_rehearse(self.agent):
            return
        try:
            with _unobserved():
                played, moves = _build(_spare(self.agent), agent), len(test_env.players()) or 1
                play_episodes(played, _spare_env(test_env), 1, 0, self.greedy, moves)
        except MistakeError as error:
            raise UsageError(f"{self!r} can't play {test_env!r}. {error}") from error
        except Exception as error:  # The user's code, which may raise anything.
            if differs:
                raise UsageError(
                    f"{self!r} can't play {test_env!r} ({error!r}). Its players, observations and "
                    f"actions are {_spaces(test_env)}, and the run's are {_spaces(run_env)}. Pass "
                    "an env that fits the agent."
                ) from error
            warnings.warn(
                f"{self!r} failed in a trial before the first step ({error!r}). Unless that mends "
                "itself by the first evaluation, correct its agent= or its env.",
                stacklevel=2,
            )

    def _next_seed(self) -> int:
        # The count makes the seeds differ when the hook is used in several runs with one seed.
        own = seeds.derive(current_run().next_seed(), seeds.Stream.NESTED, len(self.history))
        if self._first_seed is None:
            self._first_seed = own
        if self._options.seed is not None:
            return self._options.seed
        return own if self.keep_best is None else self._first_seed

    @seeds.globals_kept()  # `agent` and `score` are the user's code too.
    def _evaluate(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        (test_env, player), seed = self._env_and_player(env), self._next_seed()
        rules = seed, self.greedy, self.max_episode_steps, player
        can_replay = self.keep_best is not None and _can_replay(self.agent)
        builder = _spare(self.agent) if can_replay else None  # As it is before this call.

        def replay(kept: AbstractPolicy, episodes: int) -> tuple[Evaluation, AbstractEnv]:
            with _unobserved():
                played, spare = _build(_spare(builder), kept), _spare_env(test_env)
                return play_episodes(played, spare, episodes, *rules), spare

        prefix, played = log_prefix_of(self), _build(self.agent, agent)
        hooks = self._options.hooks
        result = play_episodes(
            played, test_env, self.episodes, *rules, hooks, log_prefix=f"{prefix}/"
        )
        if len(result.lengths) < self.episodes:  # It was interrupted, so it is still due.
            return
        numbers = self._score_of(result), result.mean, result.std, result.returns, result.lengths
        record = EvaluationRecord(self._steps, *numbers)
        if path := self._best_path():
            if (to_beat := self._score_to_beat(replay)) is None:
                return
            if record.score > to_beat:
                snapshot = _snapshot(agent, self.greedy) if can_replay else None
                task = None if snapshot is None else _checksum(*replay(snapshot, 1))
                outcome = _checksum(result)
                self._kept_agent = _KeptAgent(record, record.score, outcome, snapshot, task)
                if not is_replaying():
                    self._file.keep(agent, path)
            self._file.catch_up(path)
        self.history.append(record)
        self._evaluated_at = self._steps
        for name, value in self._numbers_to_log(result, record.score):
            current_run().log(f"{prefix}/{name}", value)

    def _score_of(self, result: Evaluation) -> float | None:
        if self.score is not None:
            return as_number("eval/score", self.score(result))
        return None if isinstance(result.mean, dict) else result.mean

    def _score_to_beat(self, replay: _Replay) -> float | None:
        """The kept agent's score on the task as it is now, or None if the run is interrupted.

        To save time it first plays one episode. If that goes as it did before, and leaves the env
        in the same state, the task has not changed.
        """
        if (kept := self._kept_agent) is None:
            return -math.inf if (best := _first_best(self.history)) is None else best.score
        if kept.snapshot is None or (task := _checksum(*replay(kept.snapshot, 1))) == kept.task:
            return kept.score
        result, _ = replay(kept.snapshot, self.episodes)
        if len(result.lengths) < self.episodes:
            return None
        if (outcome := _checksum(result)) != kept.outcome:
            score = cast(float, self._score_of(result))
            kept.score = -math.inf if math.isnan(score) else score
        kept.task, kept.outcome = task, outcome
        return kept.score

    def _numbers_to_log(self, result: Evaluation, score: Any) -> Iterator[tuple[str, float]]:
        is_by_player, options = isinstance(result.returns, dict), self._options
        for name, value in (("return", result.mean), ("return_std", result.std)):
            for player, number in (value if is_by_player else {None: value}).items():
                yield with_player(name, player), number
        yield "length", statistics.fmean(result.lengths)
        for player in result.returns if is_by_player else [None]:
            infos = [info[player] for info in result.infos] if is_by_player else result.infos
            episodes = range(len(infos))
            found = {key: entries_of(infos, key, episodes) for key in options.info_keys}
            if (flags := successes(entries_of(infos, "is_success", episodes))) is not None:
                found["success"] = flags
            keys = (key for info in infos if isinstance(info, dict) for key in info)
            options.keys_seen = {*(options.keys_seen or ()), *map(str, keys)}
            for key, entries in found.items():
                if numbers := [as_number(key, entry) for entry in entries if entry is not None]:
                    yield with_player(key, player), sum(numbers) / len(numbers)
        if score is not None:
            yield "score", score

    def _state_to_save(self) -> dict[str, Any]:
        content = None
        if (path := self._best_path()) and self.best is not None:
            self._file.catch_up(path)
            content = content_of(path)  # It may be overwritten before the run is killed.
        history: Any = self.history
        if {EvaluationRecord} == set(map(type, history)):  # Columns are stored far more quickly.
            names = [field.name for field in dataclasses.fields(EvaluationRecord)]
            history = tuple([getattr(record, name) for record in history] for name in names)
        return super()._state_to_save() | {
            "history": history,
            "kept": content,
            "kept agent": ForResume(self._kept_agent),
            "builder": None if isinstance(self.agent, AbstractPolicy) else self.agent,
            "watchers": list(self._options.hooks),
        }

    def _load_state(self, saved: Saved) -> None:
        content, env, history = saved.take("kept"), saved.split("env"), saved.take("history")
        self.history[:] = map(EvaluationRecord, *history) if isinstance(history, tuple) else history
        self._kept_agent = saved.take("kept agent")
        saved.take("watchers", list(self._options.hooks))
        if self.env is not None and env.peek("env") is not None:
            with contextlib.suppress(NotRestoredError):  # It is reset before it is next used.
                super()._load_state(env)
        builder = saved.take("builder", self.agent)
        if builder is not None and self.agent is not None:
            self.agent = builder
        super()._load_state(saved)
        if content and (path := self._best_path()) and not is_replaying():
            self._file.put_back(content, path)

    def __repr__(self) -> str:
        name = f", name={self._options.name!r}" if self._options.name else ""
        return f"Evaluate(every={self.every}, episodes={self.episodes}{name})"


_Replay = Callable[[AbstractPolicy, int], tuple[Evaluation, AbstractEnv]]


@dataclasses.dataclass
class _Options:
    """Held apart, since a subclass of `Evaluate` may use these names for something of its own."""

    name: str | None
    seed: int | None
    hooks: list[AbstractHook]
    info_keys: tuple[str, ...]
    at_start: bool
    at_end: bool
    keys_seen: set[str] | None = None


def log_prefix_of(hook: Evaluate) -> str:
    """What the names that `hook` logs in the current run begin with."""
    return hook._log_prefix or "eval"


def _free_prefix(name: str | None, taken: list[str | None]) -> str:
    """`eval/<name>`. Unnamed hooks get `eval`, then `eval/2` and so on."""
    numbered = ("eval" if n == 1 else f"eval/{n}" for n in itertools.count(1))
    prefix = f"eval/{name}" if name else next(p for p in numbered if p not in taken)
    if prefix in taken:
        raise UsageError(f"Two Evaluate hooks would log {prefix}/return. Give each its own name.")
    return prefix


def _first_best(history: list[EvaluationRecord]) -> EvaluationRecord | None:
    scored = (r for r in history if r.score is not None and not math.isnan(r.score))
    return max(scored, key=lambda record: record.score, default=None)


def _build(builder: Any, agent: AbstractPolicy) -> AgentLike:
    """What `Evaluate(agent=builder)` plays when the run's agent is `agent`."""
    if builder is None or isinstance(builder, AbstractPolicy):
        return agent if builder is None else builder
    built: AgentLike = call_with_optional(builder, agent)
    return built


def _is_left_alone(value: object) -> bool:
    return isinstance(value, AbstractPolicy | AbstractEnv | AbstractHook | Run)


def _spare(builder: Any) -> Any:
    """A copy of `builder` whose calls leave the original's counts and pools as they are."""
    if builder is None or _is_left_alone(builder):
        return builder
    return twins_with_variables(builder, 1, shares=_is_left_alone)[0]


def _can_rehearse(builder: object) -> bool:
    """Whether `_spare` can do its job, which it can't if the builder draws from a generator."""

    def enters(place: values.Place) -> bool:
        is_library_code = place.kind is values.Kind.CODE and is_library(place.value)
        return not (is_library_code or _is_left_alone(place.value))

    return not any(inspect.isgenerator(place.value) for place in values.walk(builder, enters))


def _can_replay(builder: Any) -> bool:
    """Whether the kept agent can take the place of the run's in what `builder` builds."""
    is_function = builder is not None and not isinstance(builder, AbstractPolicy)
    return builder is None or (is_function and needs_arguments(builder) and _can_rehearse(builder))


def _spare_env(env: AbstractEnv) -> AbstractEnv:
    """A copy of the env if one can be made, since it may count its resets."""
    played = nesting.env_to_play(env, current_run())
    return nesting.spare_env(env) if played is env else played


def _snapshot(agent: object, greedy: bool) -> AbstractPolicy | None:
    with contextlib.suppress(UsageError, TypeError):  # A line-up function has no fixed copy.
        return agent.snapshot(greedy) if isinstance(agent, AbstractPolicy) else None
    return None


def _checksum(result: Evaluation, env: AbstractEnv | None = None) -> int:
    return nodes.fingerprint(capture([result.returns, result.lengths, result.infos, env]))


def _spaces(env: AbstractEnv) -> list[tuple[object, ...]]:
    players = env.players() or [None]
    return [(p, ask(env.state_space, p), ask(env.action_space, p)) for p in players]


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Keep what the block logs or warns of from the user, who has not asked for these episodes."""
    position, hooks = current_run().position, [(run, run.hooks) for run in outwards(current_run())]
    try:
        for run, _ in hooks:
            run.hooks = ()
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        # Later nested runs then get the seeds that they would have had.
        current_run().position = position
        for run, own in hooks:
            run.hooks = own
