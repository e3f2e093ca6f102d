"""Everything that a run is between two steps, as one state tree."""

from __future__ import annotations

import inspect
import itertools
import json
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np

from rlcore._base import seeds
from rlcore._base.checks import UsageError, name_of
from rlcore._persist import archive, migrations, nodes, state, values
from rlcore._persist.keeper import Keeper
from rlcore._persist.names import is_ours, tag_of
from rlcore._persist.restoring import Restorer
from rlcore._runner import dispatch
from rlcore._runner.episodes import Episodes, LaneEpisodes
from rlcore._runner.seating import Team, picker_of, rejoin
from rlcore.core.context import Run
from rlcore.core.hook import AbstractHook, walk
from rlcore.core.policy import AbstractPolicy
from rlcore.core.stop import UsersCondition, catch_up, leaves_of, singles_of, watchers_of
from rlcore.envs.adapters.foreign import NotRestoredError
from rlcore.envs.base import AbstractEnv, ask, begin, layers_of, movers_of, steps_taken
from rlcore.envs.vector.base import VectorEnv, backend_of

Settings = dict[str, dict[str, Any]]
"""The public settings of each hook and condition, by the name that it is stored under."""

_WAYS_OUT = (
    "Give the class that holds it a state_dict() and load_state_dict(), or resume with "
    "Checkpoint(exact=False) or --inexact, which keeps the script's object and starts a new "
    "episode."
)


class InexactError(UsageError):
    """A run can't go on exactly as it would have."""


class RunState:
    """Captures and restores one run. Build it once every `pre_experiment` has been called.

    Args:
        earlier: The "settings" of the checkpoint that will be restored, if there is one.

    Attributes:
        outline: What must be the same in a script that resumes.
        lasting: The large arrays as the script made them.
        is_checked: Whether the restored stop conditions have counted the latest step.
    """

    def __init__(
        self,
        run: Run,
        agent: AbstractPolicy,
        checkpoint: AbstractHook,
        also: Mapping[str, object],
        earlier: Settings,
    ) -> None:
        self.run, self.agent = run, agent
        watchers = watchers_of(run.stop_condition)
        hooks = [hook for hook in run.hooks if all(hook is not h for h in (checkpoint, *watchers))]
        self.outline = _outline(run, agent, also)
        self.is_checked = False
        self._has_env = run.open_episodes is not None  # What `fit` learns from never changes.
        self._teams = [part for part in (run.policy, *walk(hooks)) if isinstance(part, Team)]
        self._told: set[str] = set()

        self._stops = _by_name("stop", leaves_of(run.stop_condition), earlier)
        resets = [leaf for leaf in leaves_of(run.reset_condition) if leaf is not None]
        named = _by_name("reset", resets, earlier) | _by_name("hook", hooks, earlier)
        for name, stop in self._stops.items():  # Watchers come and go with their conditions.
            named |= {f"watcher {tag_of(type(w))} {name.split()[-1]}": w for w in watchers_of(stop)}
        named |= self._stops
        self._settings = {name: _settings_of(part) for name, part in named.items()}
        # The env comes first, so that a simulator is met inside the adapter that replays it.
        self._roots: dict[str, object] = {}
        if self._has_env:
            self._roots |= {"env": run.env, "episodes": run.open_episodes}
        self._roots |= {f"also {name}": value for name, value in also.items()}
        self._roots |= {"agent": agent, "policy": run.policy} | named
        self.keeper = Keeper(self._roots, [checkpoint, run, *[run.env] * (not self._has_env)])

        singles = zip(self._stops, singles_of(run.stop_condition), strict=True)
        self._users_stops = {name: s for name, s in singles if isinstance(s, UsersCondition)}
        first = self.keeper.take_baseline()
        self._built = {name: self._fingerprint(name, first) for name in self._users_stops}
        self.lasting = archive.lasting_arrays(first)

    def _fingerprint(self, name: str, first: nodes.State) -> int:
        """A checksum of how the script built one part, with the variables that its code uses."""
        own = [each.fingerprint for each in self.keeper.baseline.variables if each.path[0] == name]
        return nodes.fingerprint([first["roots"].get(name), own])

    def capture(self) -> dict[str, Any]:
        """The run's state. It shares the live arrays, so write it out at once."""
        step, episodes, finished, *seeding = self.run.position
        parts = self.keeper.capture()
        env = self.run.env
        if step and isinstance(env, VectorEnv) and (held := backend_of(env.unwrapped).unstorable()):
            parts["lost"].append(f"The lanes of {env!r}, because of {held},")
        if lost := [name for name in parts["lost"] if name not in self._told]:
            self._told.update(lost)
            warnings.warn(
                f"{', '.join(lost)} can't be stored, so a resume from step {step:,} will be "
                f"refused. {_WAYS_OUT}",
                stacklevel=2,
            )
        stops = self._users_stops.items()
        answers = {name: (self._built[name], np.asarray(stop.answer, bool)) for name, stop in stops}
        return {
            "run": state.capture((step, episodes, list(map(tuple, finished)), *seeding)),
            "observation": self._observation(),
            "parts": parts,
            "settings": self._settings,
            "agent": self._description(),
            "answers": answers,
            "is checked": True,
            "generators": seeds.global_state(),
        }

    def _description(self) -> str:
        """What `rlcore.load` builds the agent from. It asks again for what JSON can't hold."""
        describe: Any = getattr(self.agent, "_description", None)
        described = describe() if is_ours(describe) else {}
        return json.dumps(described, skipkeys=True, default=lambda value: {"code": name_of(value)})

    def require_fit(self, outline: Mapping[str, Any], version: int) -> None:
        """Refuse a checkpoint of another experiment, before anything is changed."""
        outline = migrations.upgraded_outline(outline, self.outline, version)
        for name in {**outline, **self.outline}:
            if (old := outline.get(name)) != (new := self.outline.get(name)):
                raise UsageError(f"Its {name} was {old}, and is now {new}.")

    def restore(self, saved: dict[str, Any], version: int, is_exact: bool) -> None:
        """Bring the run back to `saved`."""
        run, parts = self.run, saved["parts"]
        run.position = state.restore(None, saved["run"])
        if not run.step:
            # All is as the script made it but the hooks' files. Loading an agent now would also
            # keep it from taking its first weights from the seed.
            restorer = self.keeper.restorer(parts)
            for name in parts["roots"]:
                if isinstance(self._roots.get(name), AbstractHook):
                    restorer.root(name)
            return
        obstacles = [f"{name} could not be stored." for name in parts.get("lost", ())]
        _require_exact(obstacles, is_exact)
        pickers = [picker_of(team) for team in self._teams]
        others = migrations.other_roots(version, pickers, _is_policy_or_hook)
        first = self.keeper.restorer(parts, others)
        first.is_exact = is_exact
        failures = _restore_all(first)
        # Only now is it known whom the line-up functions had picked. Those get their
        # pre_experiment, and then their state again. So does data that several replays share.
        has_joined = sum(rejoin(team, self.agent, run.env) for team in self._teams)
        if has_joined or len(first.replayed) > 1:
            second = self.keeper.restorer(parts, others)
            second.replayed, second.is_exact = first.replayed, is_exact
            _restore_all(second)
        if not (obstacles := obstacles + failures) and not self._shows(saved["observation"]):
            obstacles = [f"{run.env!r} shows another observation than it did."]
        _require_exact(obstacles, is_exact)
        self._restore_stops(saved)
        if overruled := first.overruled:
            warnings.warn(
                f"The script built {', '.join(dict.fromkeys(overruled))} with other values than "
                "the checkpoint has. An env is restored whole, as is a variable that the run "
                "changed, so the saved values are used. To change one on purpose, assign it or "
                "call set_attr from a hook, once the run has resumed.",
                stacklevel=2,
            )
        if obstacles:
            warnings.warn(f"The resume is not exact. {' '.join(obstacles)}", stacklevel=2)
            if run.open_episodes is not None:
                begin(run.env)  # The stop check comes first, and needs a state.
                run.open_episodes.abandon()
        seeds.set_global_state(saved["generators"])
        for name, hook in self._roots.items():
            if name.startswith("hook ") and name not in parts["roots"]:
                self._bring_in(cast(AbstractHook, hook))

    def _bring_in(self, hook: AbstractHook) -> None:
        """Tell a hook that the script has added how far the run is, and of the open episodes."""
        run, episodes = self.run, self.run.open_episodes
        for member in walk([hook]):
            if hasattr(member, "_catch_up"):
                member._catch_up(run.step, run.episodes)
        lanes: list[AbstractEnv] = []
        if isinstance(episodes, LaneEpisodes):
            lanes = [episodes.env[lane] for lane in np.flatnonzero(~episodes.waiting).tolist()]
        elif isinstance(episodes, Episodes) and not episodes.idle:
            lanes = [run.env]
        for lane in lanes:
            dispatch.tell(hook, "pre_episode", self.agent, lane)

    def _restore_stops(self, saved: Mapping[str, Any]) -> None:
        run, self.is_checked = self.run, saved["is checked"]
        steps, episodes = run.step, run.episodes
        if not self.is_checked:  # The check that comes next counts the latest step.
            steps, episodes = steps - steps_taken(run.env), episodes - len(run.finished)
        for name in self._stops.keys() - saved["parts"]["roots"].keys():
            catch_up(self._stops[name], steps, episodes)
        for name, (built, answer) in saved["answers"].items():
            # A saved answer does not hold for a condition that the script now builds otherwise.
            was = built, saved["settings"].get(name)
            if name in self._users_stops and was == (self._built[name], self._settings[name]):
                self._users_stops[name].answer = answer.copy()

    def reconsider_stops(self) -> None:
        """Ask users' conditions again where a run had ended, since the script may now go further.

        One that counts would count that step twice. So it is put back, and its saved answer stands.
        """
        episodes = self.run.open_episodes
        for name, stop in self._users_stops.items() if self.is_checked else ():
            before, answer = self.keeper.capture([name]), stop.answer
            stop(self.agent, self.run.env if episodes is None else episodes.shown())
            if nodes.fingerprint(before) != nodes.fingerprint(self.keeper.capture([name])):
                _restore_all(self.keeper.restorer(before))
                stop.answer = answer

    def _observation(self) -> Any:
        """What the env shows now, to tell later whether it was truly restored."""
        env = self.run.env
        if not self._has_env or not self.run.step:
            return None
        if isinstance(env, VectorEnv):
            shown = None if env.players() else backend_of(env.unwrapped).fresh_states()
        else:
            shown = [ask(env.state, p) for p in (movers_of(env) if env.players() else [None])]
        return nodes.comparable(state.capture(shown))

    def _shows(self, observation: object) -> bool:
        try:
            now = self._observation()
        except Exception:  # An env that was not restored may fail in any way.
            return False
        return observation is None or state.equal(now, nodes.comparable(observation))


def _restore_all(restorer: Restorer) -> list[str]:
    """Restore every part that the script still has, and return why envs could not be."""
    failures = []
    for name in filter(restorer.roots.__contains__, restorer.tree["roots"]):
        try:
            restorer.root(name)
        except NotRestoredError as error:
            failures.append(str(error))
        except (RuntimeError, ValueError) as error:  # torch's way to say that shapes differ.
            if isinstance(error, UsageError):
                raise
            raise UsageError(f"Its {name} could not be loaded: {error}") from error
    restorer.finish()
    return failures


def _require_exact(obstacles: list[str], is_exact: bool) -> None:
    if obstacles and is_exact:
        raise InexactError(f"{' '.join(obstacles)} {_WAYS_OUT}")


def _is_policy_or_hook(value: object) -> bool:
    return isinstance(value, AbstractPolicy | AbstractHook)


def _stored_name(part: object) -> str:
    return tag_of(type(part)) if is_ours(type(part)) else name_of(part)


def _settings_of(part: object) -> dict[str, Any]:
    """Its public numbers and strings, and the names of its functions and their variables."""
    own = {"": part} if inspect.isroutine(part) else values.attributes(part)
    shown = {k: name_of(v) if inspect.isroutine(v) else v for k, v in own.items() if k[:1] != "_"}
    for key in [key for key in shown if inspect.isfunction(own[key])]:
        # Two lambdas have one name, and differ in the variables that they use.
        shown |= {f"{key} uses {each.name}": True for each in values.variables_of(own[key])}
    scalars = {key: value for key, value in shown.items() if type(value) in values.SCALARS}
    return {key: value if type(value) is str else (repr(value),) for key, value in scalars.items()}


def _by_name(kind: str, parts: Iterable[Any], earlier: Settings) -> dict[str, Any]:
    """Name the parts so that each finds its own state, even if others were added or removed.

    Of the saved parts of its class, each takes the one whose settings are most like its own.
    """
    parts = list(parts)
    stems = [f"{kind} {tag_of(type(part))}" for part in parts]
    pairs = []
    for index, (part, stem) in enumerate(zip(parts, stems, strict=True)):
        own = _settings_of(part)
        for name in (name for name in earlier if name.rpartition(" ")[0] == stem):
            differing = [key for key, value in own.items() if earlier[name].get(key) != value]
            texts = sum(type(own[key]) is str for key in differing)
            # A stop condition's texts say what it watches, and its numbers are only limits.
            if kind != "stop" or not texts:
                pairs.append((texts, len(differing), index, name))
    names: dict[int, str] = {}
    for *_, index, name in sorted(pairs, key=lambda pair: pair[:3]):
        if index not in names and name not in names.values():
            names[index] = name
    for index, stem in enumerate(stems):
        free = (f"{stem} {number}" for number in itertools.count(1))
        if index not in names:
            names[index] = next(n for n in free if n not in earlier and n not in names.values())
    return {names[index]: part for index, part in enumerate(parts)}


def _outline(run: Run, agent: AbstractPolicy, also: Iterable[str]) -> dict[str, str]:
    """What must be the same in the script that resumes, by the names that errors use."""
    env = run.env
    outline: dict[str, Any] = {
        "agent": "a function" if inspect.isroutine(agent) else _stored_name(agent),
        "seed": run.seed,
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
