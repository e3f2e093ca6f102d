"""`load`: an agent from the file that its `save` wrote."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

from rlcore import algorithms
from rlcore._base import checks
from rlcore._base.files import PathLike
from rlcore._persist import archive
from rlcore._persist.names import OURS
from rlcore.algorithms.loading import agent_from
from rlcore.policies import Agent


def load(
    path: PathLike, *, into: Agent | None = None, trust: bool = False, **settings: object
) -> Any:
    """Load an agent. No code is run from the file, so code that it was built with is passed again.

    It comes with an empty replay buffer, on the CPU unless `device` is given, and goes on learning
    where it left off.

    Args:
        path: A file that `agent.save` wrote.
        into: Load into this agent and return it, as one assembled by hand needs.
        trust: If the agent's class is not one of rlcore's, import the module that the file names
            for it. Otherwise you import that module first.
        **settings: Replace saved settings, or supply those that are code, such as `network=`.
    """
    contents = archive.read(path, "agent")
    name = str(contents.header.get("class", ""))
    if name.startswith(OURS) and name.removeprefix(OURS) not in algorithms.__all__:
        import rlcore.offline  # noqa: F401 - Always this one, whatever the file says.
    with checks.reading(path):
        if trust and into is None and name and not name.startswith(OURS):
            with contextlib.suppress(ModuleNotFoundError):  # The class may be defined all the same.
                importlib.import_module(name.partition(":")[0])
        return agent_from(path, contents, into, settings)
