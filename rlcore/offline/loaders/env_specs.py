"""The Gymnasium spec of the env that a Minari dataset names, and the code that it would run."""

from __future__ import annotations

import dataclasses
import json

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rlcore._persist import trust
from rlcore.envs.adapters.suites import register_suite_of


def read_spec(text: str) -> EnvSpec:
    """Parse a spec, also one that Gymnasium 0.29 wrote, as many published datasets have."""
    spec, known = json.loads(text), {field.name for field in dataclasses.fields(EnvSpec)}
    spec = {key: value for key, value in spec.items() if key in known}
    wrappers = []
    for wrapper in spec.get("additional_wrappers") or ():
        module, _, name = wrapper["entry_point"].partition(":")
        if module.startswith("gymnasium.") and hasattr(gymnasium.wrappers, name):
            wrapper["entry_point"] = f"gymnasium.wrappers:{name}"
            if "deque_size" in (wrapper["kwargs"] or ()):
                wrapper["kwargs"]["buffer_length"] = wrapper["kwargs"].pop("deque_size")
        wrappers.append(wrapper)
    return EnvSpec.from_json(json.dumps(spec | {"additional_wrappers": wrappers}))


def foreign_code(spec: EnvSpec) -> list[str]:
    """List what making the env would run, apart from a registered env and built-in wrappers."""
    register_suite_of(spec.id)
    registered = gymnasium.registry.get(spec.id)
    is_registered = registered is not None and registered.entry_point == spec.entry_point
    code = [] if is_registered else [str(spec.entry_point)]
    code += trust.imports_in(spec.kwargs)
    for wrapper in spec.additional_wrappers:
        if not trust.is_builtin_class(wrapper.entry_point):
            code.append(wrapper.entry_point)
        code += trust.imports_in(wrapper.kwargs)
    return code
