"""`Profile`: where a run's time goes."""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

from rlcore.core.context import Run, current_run
from rlcore.core.hook import AbstractHook
from rlcore.core.policy import AbstractPolicy
from rlcore.envs.base import AbstractEnv


class Profile(AbstractHook):
    """Times the parts of a run. Printing it gives a table.

    Attributes:
        seconds: The time under "env", "acting", "learning", "evaluation" and each other hook's
            class name. The steps of nested runs count as "evaluation", and not for the hook that
            started them.
    """

    _unsaved = ("seconds", "_counted")

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("env", "acting", "learning", "evaluation"), 0.0)
        self._counted = 0.0  # The sum of `seconds`.

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        run = current_run()
        for hook in run.hooks:
            if hook is not self:
                self.seconds.setdefault(type(hook).__name__, 0.0)
        run.around_calls(functools.partial(self._timed, run))

    def _timed(self, run: Run, part: object, call: Callable[..., Any]) -> Callable[..., Any]:
        name = part if isinstance(part, str) else type(part).__name__
        name = name if current_run() is run else "evaluation"

        def timed(*args: object) -> object:
            counted, start = self._counted, perf_counter()
            result = call(*args)
            own = perf_counter() - start - (self._counted - counted)
            self.seconds[name] = self.seconds.get(name, 0.0) + own
            self._counted += own
            return result

        return timed

    def __str__(self) -> str:
        total, width = sum(self.seconds.values()) or 1.0, max(map(len, self.seconds))
        rows = sorted(self.seconds.items(), key=lambda row: -row[1])
        lines = [f"{name:{width}}  {time:9.3f}  {time / total:6.1%}" for name, time in rows]
        return "\n".join([f"{'part':{width}}  {'seconds':>9}  {'share':>6}", *lines])
