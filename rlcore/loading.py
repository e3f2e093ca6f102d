"""`load`: an agent from the file that its `save` wrote, or from a checkpoint."""

from __future__ import annotations

import contextlib
import importlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlcore import algorithms
from rlcore._base import checks
from rlcore._base.files import PathLike
from rlcore._persist import archive, nodes, state
from rlcore._persist.names import OURS
from rlcore._persist.restoring import Restorer
from rlcore.algorithms.loading import agent_from
from rlcore.hooks.checkpoint_folder import latest_in
from rlcore.policies import Agent


def load(
    path: PathLike, *, into: Agent | None = None, trust: bool = False, **settings: object
) -> Any:
    """Load an agent. No code is run from the file, so code that it was built with is passed again.

    It comes with an empty replay buffer, on the CPU unless `device` is given, and goes on learning
    where it left off.

    Args:
        path: A file that `agent.save` wrote, or a `Checkpoint`'s folder for its latest agent.
        into: Load into this agent and return it, as one assembled by hand needs.
        trust: If the agent's class is not one of rlcore's, import the module that the file names
            for it. Otherwise you import that module first. It also opens a checkpoint that holds
            another account's pickles.
        **settings: Replace saved settings, or supply those that are code, such as `network=`.
    """
    if Path(path).is_dir():
        with checks.reading(path):
            restorer = _AgentRestorer(latest_in(Path(path), trust))
            contents, load_state = restorer.agent_file(path, into), restorer.load
    else:
        contents, load_state = archive.read(path, "agent"), state.load
    name = str(contents.header.get("class", ""))
    if name.startswith(OURS) and name.removeprefix(OURS) not in algorithms.__all__:
        import rlcore.offline  # noqa: F401 - Always this one, whatever the file says.
    with checks.reading(path):
        if trust and into is None and name and not name.startswith(OURS):
            with contextlib.suppress(ModuleNotFoundError):  # The class may be defined all the same.
                importlib.import_module(name.partition(":")[0])
        return agent_from(path, contents, into, settings, load_state)


class _AgentRestorer(Restorer):
    """Takes from a checkpoint what the agent's own file would hold. There is no script to ask."""

    def __init__(self, checkpoint: archive.Contents) -> None:
        super().__init__(checkpoint.state["parts"])
        self._checkpoint = checkpoint

    def agent_file(self, path: PathLike, into: Agent | None) -> archive.Contents:
        """The header and the policy's state."""
        agent = self._state_of(self.tree["roots"]["agent"])
        header = json.loads(self._checkpoint.state.get("agent", "{}"))
        if not {"policy", "trajectory"} <= agent.keys():
            raise checks.UsageError(f"The run in {path} had no single Agent. Resume it instead.")
        if not header and into is None:
            raise checks.UsageError(
                f"{path} does not say how its agent was built. Build it again the same way, and "
                "call load(path, into=agent)."
            )
        policy = dict(self._state_of(agent["policy"]))
        return archive.Contents(
            {"spaces": None, "settings": {}} | header, policy, self._checkpoint.version
        )

    def _state_of(self, node: Any) -> Mapping[str, Any]:
        node = self.labelled[node["state"]] if nodes.tag_of_node(node) == "same" else node
        return node["state"] if nodes.tag_of_node(node) == "part" else {}

    def load(self, part: Any, state: Mapping[str, Any], version: int) -> None:
        of_the_script = "assigned by the run", "callables"
        super().load(part, {k: v for k, v in state.items() if k not in of_the_script}, version)
