"""`HoldsAgents`, through which a setting's name reaches the agents inside a team or a search."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rlcore._persist.names import is_ours


class HoldsAgents:
    """A policy on which a setting's name means that setting, of each agent in it that has one."""

    def _learning_agents(self) -> list[Any]:
        """The agents that learn inside it. There are none while it is being built."""
        raise NotImplementedError

    def _with_settings(self) -> list[Any]:
        return [agent for agent in self._learning_agents() if hasattr(agent, "_setting_names")]

    def __setattr__(self, name: str, value: object) -> None:
        agents = [] if name[0] == "_" or name in self.__dict__ else self._with_settings()
        is_whole = name == "settings" and hasattr(value, "_assign_settings")
        if owners := [agent for agent in agents if is_whole or name in agent._setting_names()]:
            for agent in owners:
                setattr(agent, name, value)
            return
        for agent in agents if is_ours(type(self)) else ():
            agent._refuse_misspelling(name)
        super().__setattr__(name, value)

    if not TYPE_CHECKING:  # So that a type checker finds a misspelling.

        def __getattr__(self, name: str) -> object:
            agents = [] if name[0] == "_" else self._with_settings()
            found = [getattr(agent, name) for agent in agents if name in agent._setting_names()]
            if not found:
                return super().__getattribute__(name)
            if any(value != found[0] for value in found):
                raise AttributeError(f"The agents of {self!r} differ in {name}. Ask one of them.")
            return found[0]
