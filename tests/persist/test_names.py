"""Stored names change only together with a migration.

`keys-<version>.json` holds the keys of each stored class in that version, and is never rewritten
once the version is released. `python -m tests.persist.test_names` writes the current version's.
"""

import dataclasses
import importlib
import json
from pathlib import Path

import pytest
import torch

from rlcore import AbstractHook, RandomPolicy, StopAfterNSteps, load, run
from rlcore._base.checks import UsageError
from rlcore._persist import archive, migrations, names, state
from rlcore.algorithms import DQN
from rlcore.envs import VectorEnv, make
from rlcore.hooks import Checkpoint, StepsPerEpisode, TotalRewardPerEpisode
from rlcore.wrappers import MaxTimeoutEnv

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# Version 2's classes that are gone.
CONVERTED_BY_THEIR_OWNERS = {
    *("VectorEnv", "MoverLanes", "WrappedLanes", "EnvLanes", "TurnLanes", "GymnasiumLanes"),
    *("LanesWrapper", "ActionTransformedLanes", "FlatLanes", "LegalActionsLanes", "ObservedLanes"),
    *("RepeatingLanes", "RewardOverriddenLanes", "RewardTransformedLanes", "StackedLanes"),
    *("StateCachedLanes", "StateTransformedLanes", "TimeoutLanes", "SameEpisodes", "_Collector"),
}


def stored_classes():
    found = {}
    for folder in ("rlcore", "hooks", "wrappers", "experiments"):
        for file in sorted((ROOT / folder).rglob("[!_]*.py")):
            path = ".".join(file.relative_to(ROOT).with_suffix("").parts).removeprefix("rlcore.")
            for cls in vars(importlib.import_module(f"rlcore.{path}")).values():
                if isinstance(cls, type) and names.is_ours(cls) and is_stored(cls):
                    first = found.setdefault(names.tag_of(cls), cls)
                    is_alias = issubclass(cls, first) and names.keys_of(cls) == names.keys_of(first)
                    assert is_alias, "Two share a tag."
    return found


def is_stored(cls):
    is_data = dataclasses.is_dataclass(cls) and cls.__module__.split(".")[1] in DATA_PACKAGES
    return issubclass(cls, state.Stateful | torch.nn.Module) or is_data


DATA_PACKAGES = {"data", "envs", "hooks", "policies", "pipes"}


def declared():
    return {tag: sorted(names.keys_of(cls).all) for tag, cls in sorted(stored_classes().items())}


def snapshot(version):
    return json.loads((HERE / f"keys-{version}.json").read_text())


def migrated(cls, keys, version):
    """The keys that the migrations make of those of `version`."""
    keys = set(keys)
    for step in range(version, migrations.VERSION):
        changes = migrations.changes_of(cls, step)
        new = {old: key for change in changes for old, key in change.renamed.items()}
        keys = {new.get(key, key) for key in keys}.union(*(change.added for change in changes))
        keys = keys.difference(*(change.dropped for change in changes))
    if version < 3 and issubclass(cls, VectorEnv):  # Its conversion makes a batch of these.
        keys -= {"now", "global_states", "last_actions"}
    return keys


@pytest.mark.parametrize("file", sorted(HERE.glob("keys-*.json")), ids=lambda file: file.stem)
def test_the_migrations_lead_from_each_versions_keys_to_the_declared_ones(file):
    version, classes, faults = int(file.stem.removeprefix("keys-")), stored_classes(), {}
    for old_tag, keys in snapshot(version).items():
        path = f"rlcore.old:{old_tag}" if version == 1 else names.OURS + old_tag
        cls = classes.get(migrations.class_name(path, version).removeprefix(names.OURS))
        if version < 3 and old_tag in CONVERTED_BY_THEIR_OWNERS:
            continue
        if cls is None:
            faults[old_tag] = "is gone: keep its tag, or give the new one in `TAGS`"
        elif differ := migrated(cls, keys, version) ^ names.keys_of(cls).all:
            faults[old_tag] = f"needs a migration for {sorted(differ)}"
    assert not faults


def test_a_key_that_changes_without_a_migration_is_caught(monkeypatch):
    monkeypatch.delitem(migrations.CHANGES[1], "MaxTimeoutEnv")
    with pytest.raises(AssertionError, match="MaxTimeoutEnv.*needs a migration"):
        test_the_migrations_lead_from_each_versions_keys_to_the_declared_ones(HERE / "keys-1.json")


def train(folder, steps):
    env = MaxTimeoutEnv(make("CartPole-v1"), 15)
    agent = DQN(env, hidden=(4,), learning_starts=5, buffer_size=100)
    run(agent, env, StopAfterNSteps(steps), [StepsPerEpisode(), Checkpoint(folder)], seed=0)
    return agent


def change(path, kind, how):
    """Rewrite a file with `how` applied to the state of its optimiser."""

    def visit(node):
        if isinstance(node, dict):
            if "momentum" in node:
                how(node)
            for part in node.values():
                visit(part)

    header, saved, _ = archive.read(path, kind)
    visit(saved)
    archive.write(path, kind, header, saved)


@pytest.mark.parametrize("kind", ["agent", "checkpoint"])
@pytest.mark.parametrize(
    ("how", "message"),
    [
        (lambda step: step.pop("momentum"), "GradientStep has no momentum key"),
        (lambda step: step.update(first=step.pop("momentum")), "no momentum key.*'first'"),
        (lambda step: step.update(velocty=1), "unknown key 'velocty'.*'velocity'"),
    ],
)
def test_a_missing_or_unknown_key_is_an_error(tmp_path, kind, how, message):
    train(tmp_path, 20).save(tmp_path / "agent")
    path = tmp_path / "agent" if kind == "agent" else next(tmp_path.glob("*-end.safetensors"))
    change(path, kind, how)
    with pytest.raises(UsageError, match=message):
        load(path) if kind == "agent" else train(tmp_path, 30)


def test_a_missing_key_is_an_error_in_version_1_too(tmp_path, monkeypatch):
    path = tmp_path / "agent"
    path.write_bytes((ROOT / "tests/algorithms/samples/DQN-v1.safetensors").read_bytes())
    with monkeypatch.context() as release:
        release.setattr(archive, "VERSION", 1)
        change(path, "agent", lambda step: step.pop("momentum"))
    with pytest.raises(UsageError, match="no momentum key"):
        load(path)


def test_a_file_names_no_module_or_private_attribute_of_ours(tmp_path):
    train(tmp_path, 20)

    def faults(node):
        if isinstance(node, dict):
            if str(node.get("class")).startswith("rlcore"):
                yield from [node["class"]] * (not node["class"].startswith("rlcore:"))
                keys = node["state"] if node["@"] == "part" else ()
                yield from (key for key in keys if key[0] in "._")
            node = list(node.values())
        for part in node if isinstance(node, list | tuple) else ():
            yield from faults(part)

    assert not list(faults(archive.read(next(tmp_path.glob("*-end*")), "checkpoint").state))


class Timed(MaxTimeoutEnv):
    """Its `steps` is spelt as the key under which its base stores its own count."""

    steps = 0

    def act(self, action):
        super().act(action)
        self.steps += 10


def test_users_attributes_never_collide_with_our_keys(tmp_path):
    def script(folder, steps):
        env, hook = Timed(make("Pendulum-v1"), 7), TotalRewardPerEpisode()
        hook.notes = []

        class Noting(AbstractHook):
            def post_episode(self, agent, env):
                hook.notes.append(env.steps)

        hooks = [hook, Noting(), Checkpoint(tmp_path / folder)]
        run(RandomPolicy(), env, StopAfterNSteps(steps), hooks, seed=0)
        return hook.notes

    script("parts", 10)
    assert script("parts", 22) == script("whole", 22) == [70, 140, 210]


def test_a_state_dict_of_the_first_release_still_loads():
    env = Timed(make("CartPole-v1"), 7)
    env.load_state_dict({"_steps": 7, "steps": 70})
    assert env.steps == 70 and env.state_dict()["steps"] == 7


if __name__ == "__main__":
    rows = (f"{json.dumps(tag)}: {json.dumps(keys)}" for tag, keys in declared().items())
    (HERE / f"keys-{migrations.VERSION}.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
