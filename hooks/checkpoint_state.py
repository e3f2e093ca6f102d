"""Everything that a run is between two steps, as one state tree."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rlcore._base import seeds
from rlcore._base.checks import UsageError, name_of
from rlcore._persist import roots, state
from rlcore._persist.baseline import Baseline
from rlcore._persist.migrations.version_2_envs import upgraded_outline
from rlcore._persist.names import is_ours, tag_of
from rlcore._persist.watch import Watch
from rlcore._runner.seating import Team, rejoin, roster_of
from rlcore.core.context import Run
from rlcore.core.hook import AbstractHook, walk
from rlcore.core.policy import AbstractPolicy, FunctionPolicy
from rlcore.core.stop import (
    AbstractStopCondition,
    UsersCondition,
    catch_up,
    leaves_of,
    singles_of,
    watchers_of,
)
from rlcore.envs.adapters.foreign import NotRestoredError
from rlcore.envs.adapters.from_gymnasium_vector import GymnasiumBackend
from rlcore.envs.base import (
    AbstractEnv,
    ask,
    begin,
    layers_of,
    movers_of,
    steps_taken,
)
from rlcore.envs.vector.base import (
    VectorEnv,
    backend_of,
)
from rlcore.hooks.progress import Progress


class TooDeepError(UsageError):
    """A part of the run is nested too deeply to be stored."""


class RunState:
    """Captures and restores one run. Build it once every `pre_experiment` has been called."""

    def __init__(
        self, run: Run, agent: AbstractPolicy, checkpoint: AbstractHook, also: Mapping[str, object]
    ) -> None:
        self.run, self.agent = run, agent
        watchers = watchers_of(run.stop_condition)  # They come and go with their conditions.
        hooks = [hook for hook in run.hooks if all(hook is not h for h in (checkpoint, *watchers))]
        self._has_env = run.open_episodes is not None  # What `fit` learns from never changes.
        self._opaque = [checkpoint, run, *[run.env] * (not self._has_env)]
        self._teams = [part for part in (run.policy, *walk(hooks)) if isinstance(part, Team)]
        # `also` comes first, so that what a line-up takes from a pool is restored in the pool.
        self._roots = {f"also {name}": value for name, value in also.items()}
        for index, team in enumerate(self._teams):
            picker = roster_of(team).picker
            self._roots |= {f"line-up {index} {name}": part for name, part in _within_reach(picker)}
        self._roots |= {"agent": agent, "policy": run.policy}
        if self._has_env:
            self._roots |= {"env": run.env, "episodes": run.open_episodes}
            resets = (leaf for leaf in leaves_of(run.reset_condition) if leaf is not None)
            self._roots |= _by_name("reset", (r for r in resets if not inspect.isroutine(r)))
        self._roots |= _by_name("hook", hooks) | _by_name("watcher", watchers)
        self._stops = _by_name("stop", leaves_of(run.stop_condition))
        self.outline = _outline(run, agent, hooks, also)

        self._lost: str | None = None  # Why the episode under way could not be restored.
        self._strangers: set[str] = set()
        self._baseline, self._watch = Baseline(), Watch()
        self._known: list[object] = []
        self._told: set[str] = set()
        self._built_in = {n: s for n, s in self._stops.items() if _is_built_in(s)}
        self._users = {
            name: stop
            for name, stop in self._stops.items()
            if name not in self._built_in and not inspect.isroutine(stop)
        }
        self._capture_parts()
        self._stops_watch = Watch("stop ")  # It keeps what they hold twice as one.
        self._capture_users_stops()
        singles = dict(zip(self._stops, singles_of(run.stop_condition), strict=True))
        self._askers = {n: s for n, s in singles.items() if isinstance(s, UsersCondition)}
        self._first_stops = {n: self._whole(s.condition) for n, s in self._askers.items()}
        self.is_checked = False
        """Whether the restored stop conditions have counted the latest step."""

    def _capture_users_stops(self) -> dict[str, Any]:
        with self._baseline.applied():
            return self._stops_watch.capture(lambda: self._capture_stops(self._users))

    def _whole(self, stop: object) -> dict[str, Any]:
        with state.one_pass(*self._known):
            return state.capture_attributes(stop)

    def reconsider_stops(self) -> None:
        """Ask users' conditions again where a run had ended, since the script may now go further.

        One that counts would count that step twice. So it is put back, and its saved answer stands.
        """
        if not self.is_checked:
            return
        episodes = self.run.open_episodes
        for asker in self._askers.values():
            before, answer = self._whole(asker.condition), asker.answer
            asker(self.agent, self.run.env if episodes is None else episodes.shown())
            if not state.equal(before, self._whole(asker.condition)):
                state.restore_attributes(asker.condition, before)
                asker.answer = answer

    def _capture_stops(self, stops: Mapping[str, Any]) -> dict[str, Any]:
        with state.one_pass(*self._known):
            return roots.capture_roots(stops)

    def capture(self) -> dict[str, Any]:
        """The run's state. It shares the live arrays, so write it out at once."""
        step, episodes, finished, *seeding = self.run.position
        answers = {
            name: (self._first_stops[name], np.asarray(asker.answer, bool))
            for name, asker in self._askers.items()
        }
        saved = {
            "run": state.capture((step, episodes, list(map(tuple, finished)), *seeding)),
            "observation": state.capture(self._observation()),
            "stops": {name: stop.state_dict() for name, stop in self._built_in.items()},
            "users' stops": self._capture_users_stops(),
            "answers": answers,
            "generators": seeds.global_state(),
        }
        saved |= {"parts": self._capture_parts(), "opened": list(self._watch.opened)}
        if lost := [name for name in self._watch.lost if name not in self._told]:
            self._told.update(lost)
            warnings.warn(
                f"A resume from step {step:,} will not be exact: {', '.join(lost)} changed during "
                "the run, and can't be stored. Keep that state in numbers, arrays and containers, "
                "or give its class a state_dict() and load_state_dict().",
                stacklevel=2,
            )
        return saved

    def _capture_parts(self) -> dict[str, Any]:
        def capture() -> dict[str, Any]:
            with state.one_pass(*self._opaque) as met:
                parts = roots.capture_roots(self._roots)
            if not self._known:
                stops = set(map(id, self._stops.values()))
                self._known = [part for key, part in met.taken.items() if key not in stops]
            self._capture_stops(self._users)  # So that these are followed too.
            return parts

        try:
            with self._baseline.applied(), state.borrowing():
                return self._watch.capture(capture)
        except RecursionError:
            raise TooDeepError(
                f"{self._watch.where} is nested too deeply to be stored. Keep it in a flat list, "
                "or give its class a state_dict() and load_state_dict()."
            ) from None

    def require_fit(self, outline: Mapping[str, Any]) -> None:
        """Refuse a checkpoint of another experiment, before anything is changed."""
        outline = upgraded_outline(outline, self.outline)
        for name in {**outline, **self.outline}:
            if (old := outline.get(name)) != (new := self.outline.get(name)):
                raise UsageError(f"Its {name} was {old}, and is now {new}.")

    def restore(
        self, saved: dict[str, Any], version: int, read_again: Callable[[], dict[str, Any]]
    ) -> None:
        """Bring the run back to `saved`, which is used up."""
        run = self.run
        run.position = state.restore(None, saved["run"])
        parts = saved.pop("parts")
        if not run.step:
            # All is as the script made it but the hooks' files. Loading an agent now would also
            # keep it from taking its first weights from the seed.
            hooks = (name for name, root in self._roots.items() if isinstance(root, AbstractHook))
            self._restore_parts({name: parts[name] for name in hooks if name in parts})
            return
        self._restore_parts(parts)
        del parts
        # Only now is it known whom the line-up functions had picked. Those get their
        # pre_experiment, and then their state once more.
        if sum(rejoin(team, self.agent, run.env) for team in self._teams):
            self._restore_parts(read_again()["parts"])
        if self._lost is None and not self._shows(saved["observation"]):
            self._lost = (
                f"{run.env!r} shows another observation than it did. If it holds more than "
                "plain data, give it a state_dict() and load_state_dict()."
            )
        self._restore_stops(saved, version)
        for name in sorted(self._strangers):
            warnings.warn(
                f"The resume may not be exact: a line-up held a {name} that was not found in the "
                "script, and has been rebuilt. If the script keeps it, pass it in also=.",
                stacklevel=2,
            )
        if self._lost is None and (opened := saved.get("opened")):
            warnings.warn(
                f"The resume may not be exact: the run had put a file or another handle in "
                f"{', '.join(opened)}, which can't be stored. Open it in pre_experiment.",
                stacklevel=2,
            )
        if self._lost is not None and run.open_episodes is not None:
            warnings.warn(
                f"The resume is not exact: a new episode starts. {self._lost}", stacklevel=2
            )
            begin(run.env)  # The stop check comes first, and needs a state.
            run.open_episodes.abandon()
        seeds.set_global_state(saved["generators"])

    def _restore_parts(self, parts: Mapping[str, Any]) -> None:
        self._lost = None
        with self._baseline.applied(), state.one_pass() as met:
            roots.restore_roots(self._roots, parts, self._restore_root)
            regulars = (part for team in self._teams for part in roster_of(team).regulars)
            self._strangers = {name_of(part) for part in regulars if id(part) in met.blanks}
        seated = (part for team in self._teams for part in roster_of(team).seated)
        if any(isinstance(p, FunctionPolicy) and "plan" not in vars(p) for p in seated):
            self._lost = (
                "A line-up held a function made inside its own function. Define it outside."
            )

    def _restore_root(self, name: str, root: object, node: object) -> None:
        try:
            roots.restore_in_place(root, node)
        except NotRestoredError as error:
            if root is self.run.env:
                self._lost = str(error)
            else:
                warnings.warn(f"The resume is not exact. {error}", stacklevel=2)
        except (RuntimeError, ValueError) as error:  # torch's way to say that shapes differ.
            if isinstance(error, UsageError):
                raise
            raise UsageError(f"Its {name} could not be loaded: {error}") from error

    def _restore_stops(self, saved: Mapping[str, Any], version: int) -> None:
        run, self.is_checked = self.run, "answers" in saved
        with self._baseline.applied():
            roots.restore_roots(self._users, saved["users' stops"], self._restore_root)
        for name, stop in self._built_in.items():
            if name in saved["stops"]:
                state.load(stop, saved["stops"][name], version)
            elif self.is_checked:
                catch_up(stop, run.step, run.episodes)
            else:  # The check that comes next counts the latest step.
                latest = steps_taken(self.run.env)
                catch_up(stop, run.step - latest, run.episodes - len(run.finished))
        for name, (first, answer) in saved.get("answers", {}).items():
            # The answer of a condition that the script now builds otherwise says nothing.
            if name in self._askers and state.equal(first, self._first_stops[name]):
                self._askers[name].answer = answer.copy()

    def _observation(self) -> Any:
        """What the env shows now, to tell later whether it was truly restored."""
        env = self.run.env
        if not self._has_env or not self.run.step:
            return None
        if isinstance(env, VectorEnv):
            can_tell = not (
                isinstance(backend_of(env.unwrapped), GymnasiumBackend) or env.players()
            )
            return env.unwrapped.call("state") if can_tell else None
        return [ask(env.state, player) for player in (movers_of(env) if env.players() else [None])]

    def _shows(self, observation: object) -> bool:
        try:
            now = state.capture(self._observation())
        except Exception:  # An env that was not restored may fail in any way.
            return False
        return observation is None or state.equal(now, observation)


def _is_built_in(stop: object) -> bool:
    return isinstance(stop, AbstractStopCondition) and is_ours(type(stop))


def _stored_name(part: object) -> str:
    return tag_of(type(part)) if is_ours(type(part)) else name_of(part)


def _by_name(kind: str, parts: Iterable[Any]) -> dict[str, Any]:
    """Names that survive adding or removing parts of other classes."""
    seen: Counter[str] = Counter()
    named = {}
    for part in parts:
        seen[name := tag_of(type(part))] += 1
        named[f"{kind} {name} {seen[name]}"] = part
    return named


def _within_reach(function: object) -> Iterator[tuple[str, Any]]:
    """The policies, hooks and functions that a line-up function names, or has in a container.

    A script's line-up function resumes with no `also=`, and only its code says whom it reaches.
    """
    if inspect.ismethod(function):
        yield "self", function.__self__
        variables = state.attributes(function.__self__)
    else:
        variables = {}
    variables |= _variables(getattr(function, "__func__", function))
    for name, value in variables.items():
        items: Iterable[tuple[Any, Any]] = [("", value)]
        if isinstance(value, list | tuple | deque | dict):
            items = enumerate(value.values() if isinstance(value, dict) else value)
        for index, item in items:
            if isinstance(item, AbstractPolicy | AbstractHook) or inspect.isfunction(item):
                yield f"{name} {index}".strip(), item


def _variables(function: object) -> dict[str, Any]:
    """The globals and closure variables that a function's code names, in a fixed order."""
    if not inspect.isfunction(function):
        return {}
    codes = [function.__code__]
    found: dict[str, Any] = {}
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        found |= {n: function.__globals__[n] for n in code.co_names if n in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            found[name] = cell.cell_contents
    return found


def _outline(
    run: Run, agent: AbstractPolicy, hooks: list[AbstractHook], also: Iterable[str]
) -> dict[str, str]:
    """What must be the same in the script that resumes."""
    env = run.env
    outline: dict[str, Any] = {
        "agent": "a function" if inspect.isroutine(agent) else _stored_name(agent),
        "seed": run.seed,
        "list of hooks": sorted(_stored_name(h) for h in hooks if not isinstance(h, Progress)),
        "also": sorted(also),
    }
    if isinstance(env, AbstractEnv):
        outline["number of lanes"] = run.traits.lanes or "1 (a single env)"
        outline["list of players"] = list(env.players())
        for kind, space in (("state", env.state_space), ("action", env.action_space)):
            spaces = dict.fromkeys(repr(ask(space, player)) for player in env.players() or [None])
            outline[f"{kind} space"] = " and ".join(spaces)
        if not isinstance(env, VectorEnv):
            outline["env"] = " round ".join(map(_stored_name, layers_of(env)))
        elif type(env) is not VectorEnv:
            layers = (layer for layer in layers_of(env) if isinstance(layer, VectorEnv))
            outline["array env"] = " round ".join(map(_stored_name, layers))
    else:
        outline["env"] = repr(env)
    return {name: str(value) for name, value in outline.items()}
