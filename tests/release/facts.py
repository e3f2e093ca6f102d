"""What a program can see of an object, as JSON, and how that is compared with the release's."""

import dataclasses
import json
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from tests.release.agents import SETTINGS

STORED = Path(__file__).parents[1] / "stored"
SETTING_NAMES = sorted(
    {name for settings in SETTINGS.values() for name in settings}
    | {"memory", "hindsight", "optimizer", "share_features", "precision"}
)


def samples(kind):
    """The folders of one kind of sample, from every version."""
    return sorted(STORED.glob(f"version-*/{kind}/*"))


def label(sample):
    return f"{sample.parents[1].name}-{sample.name}"


def plain(value):
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | deque):
        return [plain(item) for item in value]
    return float(f"{value:.7g}") if isinstance(value, float) else value


def digest(array):
    """The size of an array, and one number that moves with each entry and with their order."""
    flat = np.asarray(array, float).ravel()
    return [flat.size, flat @ np.cos(np.arange(flat.size)) / max(flat.size, 1) ** 0.5]


def weights(module):
    return [digest(tensor) for tensor in module.state_dict().values()]


def learned(agent):
    """An agent's weights and progress."""
    learner = agent.policy.learner
    names = ("steps", "updates", "loss", "metrics", "learning_rate")
    return {"weights": weights(learner.model), **{name: getattr(learner, name) for name in names}}


def settings_of(agent):
    settings = getattr(agent, "settings", None)
    found = {name: getattr(settings, name) for name in SETTING_NAMES if hasattr(settings, name)}
    return {name: repr(value) if callable(value) else value for name, value in found.items()}


def arrays_in(state):
    if isinstance(state, Mapping):
        state = list(state.values())
    if isinstance(state, list | tuple):
        return [array for part in state for array in arrays_in(part)]
    return [np.asarray(state)] if hasattr(state, "dtype") else []


def require_numbers_kept(file, state, prefix=""):
    """Every float that the file stores under `prefix` must be somewhere in `state`.

    No public name shows an optimiser's averages, a rollout, the priorities or a network's memory.
    Looking for their values in `state_dict()` works wherever a later release puts them.
    """
    held = np.concatenate([array.astype(np.float32).ravel() for array in arrays_in(state)])
    for name, array in safetensors.numpy.load_file(file).items():
        # `state_dict()` leaves out the buffers that torch calls non-persistent.
        if name.startswith(prefix) and array.dtype.kind == "f" and ".buffers." not in name:
            assert np.isin(array[array != 0].astype(np.float32), held).all(), f"{name} is lost."


def differences(found, expected, tolerance, where=""):
    """Where `found` departs from `expected`. It may have more keys; only floats may be near."""
    if isinstance(expected, dict) and isinstance(found, dict):
        for key, item in expected.items():
            yield from differences(found.get(key, "missing"), item, tolerance, f"{where}/{key}")
    elif isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        for i, pair in enumerate(zip(found, expected, strict=True)):
            yield from differences(*pair, tolerance, f"{where}/{i}")
    elif found != expected and not (
        isinstance(expected, float)
        and isinstance(found, float)
        and abs(found - expected) <= tolerance * max(1, abs(expected))
    ):
        yield f"{where} is {found}, not {expected}"


def require_same(found, expected, tolerance):
    wrong = list(differences(plain(found), expected, tolerance))
    assert not wrong, "\n".join([f"{len(wrong)} values are not the release's:", *wrong[:12]])


def recorded(folder):
    return json.loads((folder / "expected.json").read_text())
