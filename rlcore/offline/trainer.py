"""`Trainer`, which runs a config's phases in order, and the record that lets it resume them."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import io
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlcore._base import checks, files, trees
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist import archive, state
from rlcore._persist.migrations import documents
from rlcore._persist.names import tag_of
from rlcore._persist.state import HasState
from rlcore.algorithms.loading import load
from rlcore.core.hook import AbstractHook, HookLike, flatten
from rlcore.core.stop import StopAfterNSteps
from rlcore.data.dataset import Dataset
from rlcore.hooks import Checkpoint, CSVLog, Progress
from rlcore.offline.algorithms.bc import BC
from rlcore.offline.algorithms.model_based import ModelBasedAgent
from rlcore.offline.assembly import Data, dataset_of
from rlcore.offline.base import BaseAgent
from rlcore.offline.config import require_config
from rlcore.offline.config_data import model_file, settings_of
from rlcore.offline.config_schema import Config
from rlcore.offline.dynamics import Dynamics
from rlcore.offline.learned_env import LeaEnv
from rlcore.offline.values import BehaviourQ
from rlcore.policies.fitting import fit, require_dataset

_NAMES = {"d": "dynamics", "b": "behaviour", "q": "q", "agent": "agent"}
_PHASE_METHODS = [f"_train_{name}" for name in _NAMES.values()]
_FOR_PARTS = {
    **{f"dynamics_{key}": ("d", key) for key in ("hidden", "members", "steps")},
    **{key: ("b", key) for key in ("hidden", "activation", "learning_rate")},
}
_USUAL_STEPS = {"d": 5_000, "b": 5_000, "q": 10_000}
_IN_THE_MODEL = ("policy", "trajectory", "dynamics")


class Trainer:
    """Runs `train_schedule`, saving each phase's model in `train.model_dir`.

    Started again, it loads the finished phases and resumes a broken one, with whatever they changed
    in the agent, the learned env and the evaluator. To change a phase, override `_train_dynamics`,
    `_train_behaviour` (or `_train_behavior`), `_train_q` or `_train_agent`: it trains `self.env`,
    `self.behaviour`, `self.q` or `self.agent`, which the trainer then saves.

    Args:
        agent: From `make_agent`, or any `BaseAgent`.
        train_data: The dataset.
        env: The `LeaEnv` that "d" trains. By default, one is built when it is needed.
        evaluator: From `bm_eval`, or any other hooks. They watch the "agent" phase.
        progress: Print each phase and its progress.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        unused = [name for name in _PHASE_METHODS if getattr(cls, name) is getattr(Trainer, name)]
        for name in vars(cls).keys() - {*_PHASE_METHODS, "_train_behavior"}:
            meant = [own for own in unused if own == f"_{name}"]
            if meant := meant or difflib.get_close_matches(name, unused, 1, 0.94):
                raise UsageError(f"Trainer never calls {cls.__name__}.{name}. Name it {meant[0]}.")

    def __init__(
        self,
        agent: BaseAgent,
        train_data: Dataset | Data,
        config: Config,
        env: LeaEnv | None = None,
        evaluator: HookLike = None,
        *,
        progress: bool = False,
    ) -> None:
        require_config(config, "Trainer")
        self.train_data = require_dataset(dataset_of(train_data, config), "Trainer")
        if not isinstance(agent, BaseAgent):
            raise UsageTypeError(f"Trainer needs a BaseAgent, as make_agent gives; got {agent!r}.")
        if isinstance(env, LeaEnv):
            self.env = env
        elif env is not None:
            raise UsageTypeError(
                f"Trainer's env is the LeaEnv to train, not {env!r}. Give a simulator to bm_eval, "
                "and pass that as evaluator."
            )
        self.agent, self.config, self.evaluator, self.progress = agent, config, evaluator, progress
        usual = (*agent.needs, "agent")
        self.schedule: tuple[str, ...] = config.model.chosen.train_schedule or usual
        self._watchers, self._data_checksum = flatten(evaluator), data_checksum(self.train_data)

    @functools.cached_property
    def env(self) -> LeaEnv:
        """The learned env."""
        path = model_file(self.config, "dynamics")
        return LeaEnv(self.train_data, path, **settings_of(self.config, "dynamics", Dynamics))

    @functools.cached_property
    def behaviour(self) -> BC:
        """The clone of the logged behaviour."""
        return BC(self.train_data, **settings_of(self.config, "behaviour", BC))

    @property
    def behavior(self) -> BC:
        """`behaviour`, as D2C spells it."""
        return self.behaviour

    @behavior.setter
    def behavior(self, clone: BC) -> None:
        self.behaviour = clone

    @functools.cached_property
    def q(self) -> BehaviourQ:
        """The logged behaviour's values."""
        settings = {"gamma": self.agent.settings.gamma} | settings_of(self.config, "q", BehaviourQ)
        return BehaviourQ(self.train_data, **settings)

    def train(self) -> BaseAgent:
        """Run the phases that are not finished, and return the agent."""
        plan = self._plan()
        if "agent" in plan and isinstance(self.agent, ModelBasedAgent):
            self._refuse_settings_for_parts()
        for phase in plan:
            if phase == "agent":
                self._hand_over()
            record, name = self._record(phase), _NAMES[phase]
            done = record.steps_done()
            is_due = done < self.steps(phase) and phase in self.schedule
            if not is_due or self._is_built_on(phase, done):
                self._say(f"{name}: finished earlier, in {record.file}")
                if phase == "d":
                    self.env.load(record.file)
                else:
                    load(record.file, into=self._model(phase))
                record.give_back(self._holders(phase))
                continue
            learns = self._model(phase).learns
            self._say(f"{name}: " + (f"{self.steps(phase):,} updates" if learns else "assembled"))
            record.begin([type(hook).__name__ for hook in self.hooks(phase)])
            before = list(map(_held_by, self._holders(phase)))
            is_plain = type(self)._train_behaviour is Trainer._train_behaviour
            is_plain &= "_train_behaviour" not in vars(self)
            getattr(self, "_train_behavior" if phase == "b" and is_plain else f"_train_{name}")()
            record.keep(self._holders(phase), before)
            self._model(phase).save(record.file)
            record.note(steps=self.steps(phase))
        return self.agent

    def _train_dynamics(self) -> None:
        self.env.train(self.steps("d"), self.hooks("d"), seed=self.config.train.seed)

    def _train_behaviour(self) -> None:
        self._fit("b")

    def _train_behavior(self) -> None:
        """D2C's spelling, which is called if it alone is overridden."""
        self._fit("b")

    def _train_q(self) -> None:
        self._fit("q")

    def _train_agent(self) -> None:
        if self.agent.learns:
            self._fit("agent")

    def steps(self, phase: str) -> int:
        """How many updates a phase gets."""
        total = self.config.train.total_train_steps
        if phase == "agent":
            return total
        return getattr(self.config.model, _NAMES[phase]).steps or min(total, _USUAL_STEPS[phase])

    def hooks(self, phase: str) -> list[AbstractHook]:
        """The hooks for a phase's `fit`: its log, its checkpoints, progress and the evaluator."""
        record = self._record(phase)
        return [
            *(self._watchers if phase == "agent" else ()),
            CSVLog(record.log, every=100),
            # A silent one is still added, since a checkpoint resumes only with the same hooks.
            Progress(file=None if self.progress else io.StringIO()),
            Checkpoint(record.checkpoints, every=self.config.train.save_freq),
        ]

    def _fit(self, phase: str) -> None:
        stop, seed = StopAfterNSteps(self.steps(phase)), self.config.train.seed
        fit(self._model(phase), self.train_data, stop, self.hooks(phase), seed=seed)

    def _model(self, phase: str) -> BaseAgent:
        model: BaseAgent = self.env.dynamics if phase == "d" else getattr(self, _NAMES[phase])
        return model

    def _holders(self, phase: str) -> list[HasState]:
        """What a phase may change, and a later start needs back."""
        model = self.env if phase == "d" else self._model(phase)
        return [model, *(self._watchers if phase == "agent" else ())]

    def _say(self, text: str) -> None:
        if self.progress:
            print(text, flush=True)

    def _plan(self) -> list[str]:
        """The schedule, after the earlier results that it builds on. All is checked up front."""
        plan, earlier = list(self.schedule), []
        needs = self.agent.needs if "agent" in plan else ()
        handed = getattr(self.agent.policy.learner, "handed", getattr(self.agent, "parts", ()))
        for phase in needs:
            if phase in plan[: plan.index("agent")] or _NAMES[phase] in handed or self._has(phase):
                continue
            if phase in plan or not self._record(phase).steps_done():
                raise UsageError(
                    f'The "agent" phase of {checks.name_of(self.agent)} needs the {_NAMES[phase]} '
                    f'model, which "{phase}" trains, and the train_schedule {plan} has no '
                    f'"{phase}" before it. Use {[*needs, "agent"]}.'
                )
            earlier.append(phase)
        for phase in plan:
            if phase != "agent" or not needs:  # Else what it is built on is not known yet.
                self._record(phase).steps_done()
        return earlier + plan

    def _is_built_on(self, phase: str, done: int) -> bool:
        """Whether a finished agent rests on this part, which training it further would undo."""
        agent = model_file(self.config, self.config.model.model_name)
        if phase not in self.agent.needs or "agent" not in self.schedule or not agent.exists():
            return False
        if done and getattr(self.config.model, _NAMES[phase]).steps:
            raise UsageError(
                f"{agent} is built on a {_NAMES[phase]} model of {done:,} updates, and "
                f"model.{_NAMES[phase]}.steps asks for more. To keep it, choose another "
                "train.model_dir; to train anew, delete that file."
            )
        return bool(done)

    def _refuse_settings_for_parts(self) -> None:
        """An agent that is handed its parts never builds them by its own settings."""
        settings = self.agent.settings
        for name, (phase, key) in _FOR_PARTS.items():
            if phase in self.agent.needs and hasattr(settings, name):
                own, part = getattr(settings, name), self._model(phase).settings
                theirs = self.steps(phase) if key == "steps" else getattr(part, key)
                if own not in (theirs, getattr(type(settings), name)):
                    place = f"model.{_NAMES[phase]}.{'hyper_params.' * (key != 'steps')}{key}"
                    raise UsageError(
                        f"The trainer hands {checks.name_of(self.agent)} its {_NAMES[phase]} "
                        f"model, so the agent's {name} has no effect. Set {place} instead."
                    )

    def _has(self, phase: str) -> bool:
        """Whether the phase's model is trained, by this trainer or by the user."""
        return bool(self._model(phase).policy.learner.updates)

    def _hand_over(self) -> None:
        ready = [phase for phase in self.agent.needs if self._has(phase)]
        parts: dict[str, Any] = {_NAMES[p]: self.env if p == "d" else self._model(p) for p in ready}
        if parts:
            self.agent.use(**parts)

    def _record(self, phase: str) -> PhaseRecord:
        model = self._model(phase)
        origin = {"data": self._data_checksum} | model._description()["settings"]
        origin["seed"] = self.config.train.seed if origin["seed"] is None else origin["seed"]
        del origin["device"]
        fields = dataclasses.fields(model.settings)
        usual = [f.name for f in fields if getattr(model.settings, f.name) == f.default]
        if phase == "d":
            origin["held_out"] = self.env.held_out
        if phase != "agent":
            return PhaseRecord(model_file(self.config, _NAMES[phase]), origin, usual)
        for part in filter(self._has, self.agent.needs):
            weights = self._model(part).policy.learner.model.parameters()
            origin[f"{_NAMES[part]} model"] = checksum(w.detach().cpu().numpy() for w in weights)
        origin["class"] = type(self.agent).__name__
        return PhaseRecord(model_file(self.config, self.config.model.model_name), origin, usual)


def checksum(arrays: Iterable[np.ndarray | None], text: str = "") -> str:
    """Tells some arrays, and a text that goes with them, from others."""
    crc = zlib.crc32(text.encode())
    for array in arrays:
        if array is not None:
            crc = zlib.crc32(np.ascontiguousarray(array).data, crc)
    return f"{crc:08x}"


def data_checksum(data: Dataset) -> str:
    """Tells one dataset from another."""
    is_listed = data.actions.dtype == object
    actions = data.spaces.encode(data.actions) if is_listed else data.actions
    columns = data.observations, actions, data.rewards, data.next_observations
    arrays = trees.leaves((*columns, data.terminated, data.truncated, data.masks))
    text = documents.checksummed_text(data.spaces.to_json())
    if (framing := data.framing) is not None:
        text += repr((framing.history, framing.max_change, framing.exogenous))
    return checksum(arrays, text)


def _held_by(part: state.HasState) -> dict[str, Any]:
    """The state of an agent, a learned env or a hook, less what a model's own file holds."""
    is_model = isinstance(part, BaseAgent | LeaEnv)
    return {k: v for k, v in part.state_dict().items() if not (is_model and k in _IN_THE_MODEL)}


def _names(parts: Sequence[object]) -> list[str]:
    return [tag_of(type(part)) for part in parts]


class OtherJobError(UsageError):
    """The folder holds a model that was made from other data or settings."""


class PhaseRecord:
    """One phase's files: its model, its log, its checkpoints, and a note of what it was made from.

    Args:
        file: The model's path.
        origin: All that fixes the phase's result, except the number of updates.
        usual: The settings that are at their defaults. A note that lacks one had its default.
    """

    def __init__(self, file: Path, origin: dict[str, Any], usual: Iterable[str]) -> None:
        self.file, self.origin = file, json.loads(json.dumps(origin, default=str))
        self.log = file.parent / "logs" / f"{file.stem}.csv"
        self.checkpoints = file.parent / "checkpoints" / file.stem
        self._path = file.with_suffix(".json")
        self._held = file.with_suffix(".state.safetensors")
        self._note: dict[str, Any] = {}
        if self._path.exists():
            self._note = files.read_json(self._path)
            if not isinstance(self._note, dict) or self._note.get("format") != "rlcore.phase":
                raise UsageError(f"{self._path} is not rlcore's. Choose another train.model_dir.")
            self._note = documents.upgraded(self._path, self._note)
            steps, made_from = self._note.get("steps"), self._note.get("origin")
            if not (isinstance(steps, int) and isinstance(made_from, dict)):
                raise UsageError(f"{self._path} is damaged. To train anew, delete it and {file}.")
        assumed = [*usual, *documents.NOT_IN_EVERY_PHASE_NOTE]
        saved = {key: self.origin[key] for key in assumed if key in self.origin}
        saved |= self._note.get("origin", {})
        self._changed = [k for k in saved | self.origin if saved.get(k) != self.origin.get(k)]

    def steps_done(self) -> int:
        """The updates behind the saved model; 0 if there is none. Another job's is refused."""
        if not self.file.exists():
            return 0
        if self._changed:
            # The note holds only a checksum of the data, which can't show which key changed.
            words = {"data": "data (the log's rows, env.external.data_file_path or a data.* key)"}
            changed = ", ".join(words.get(key, key) for key in self._changed[:4])
            why = f": they differ in {changed}" * bool(self._note)
            raise OtherJobError(
                f"{self.file} is from another job than this{why}. To keep it, choose another "
                "train.model_dir; to train anew, delete that file."
            )
        return int(self._note["steps"])

    def begin(self, hooks: list[str]) -> None:
        """Delete what a different or discarded attempt left, and keep what can be resumed."""
        files.require_writable(self.file)
        was_deleted = self._note.get("steps") and not self.file.exists()
        if was_deleted or self._changed or self._note.get("hooks") != hooks:
            for stale in [*self.checkpoints.glob("run-*.safetensors"), self.log]:
                stale.unlink(missing_ok=True)
        self.note(hooks=hooks, steps=self._note.get("steps", 0) * self.file.exists())

    def keep(self, parts: Sequence[state.HasState], before: Sequence[Mapping[str, Any]]) -> None:
        """Save what the phase changed in `parts`, and no model file holds."""
        changes = [
            {k: v for k, v in _held_by(part).items() if k not in old or not state.equal(old[k], v)}
            for part, old in zip(parts, before, strict=False)
        ]
        if any(changes):
            archive.write(self._held, "phase", {"parts": _names(parts)}, {"changes": changes})
        else:
            self._held.unlink(missing_ok=True)

    def give_back(self, parts: Sequence[state.HasState]) -> None:
        """Bring `parts` to where the finished phase left them. Other hooks stay as they are."""
        if self._held.exists():
            saved = archive.read(self._held, "phase")
            kept = zip(saved.header["parts"], saved.state["changes"], strict=True)
            for part, own, (name, changed) in zip(parts, _names(parts), kept, strict=False):
                if changed and name == own:
                    state.load(part, {**part.state_dict(), **changed}, saved.version)

    def note(self, **changes: object) -> None:
        """Write the note. Its `steps` are those of the saved model."""
        self._note |= documents.stamp("rlcore.phase") | {"origin": self.origin} | changes
        files.write_json(self._path, self._note)
