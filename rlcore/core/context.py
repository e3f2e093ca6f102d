"""`current_run()`: the run on this thread, as hooks see it."""

from __future__ import annotations

import bisect
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from rlcore._base import seeds
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._base.uses import THE_RUN, uses
from rlcore._persist.state import HasState
from rlcore.core.hook import AbstractHook, Media, show_media, walk
from rlcore.core.policy import AbstractPolicy
from rlcore.core.stages import overrides
from rlcore.envs.base import AbstractEnv, Player
from rlcore.envs.traits import EnvTraits

StopCheck = Callable[[AbstractPolicy, AbstractEnv], object]
CallWrapper = Callable[[object, Callable[..., Any]], Callable[..., Any]]


class Episode(NamedTuple):
    """A finished episode. With several players, `total_reward` is a dict by player."""

    lane: int
    length: int
    total_reward: Any

    def reward_of(self, player: Player) -> Any:
        """The total reward of `player`; with None, `total_reward` as it is."""
        return self.total_reward if player is None else self.total_reward[player]


Position = tuple[int, int, Sequence[tuple[int, int, Any]], int, tuple[int, int]]
"""The step, the episodes, those just finished, the seed, and the count of nested runs."""


class OpenEpisodes(HasState, Protocol):
    """The length and return so far of each episode under way."""

    length: Any
    """The steps of the episode so far; on lanes, an array."""
    total: Any
    """The return so far. With lanes or players it is a dict by player, or by None without any."""
    limit: float
    """The steps at which an evaluation cuts an episode off."""

    def shown(self) -> AbstractEnv:
        """The env as the latest step left it."""

    def abandon(self) -> None:
        """Drop them, so that new ones start."""

    def pause_ended(self) -> None:
        """Have the lanes that have just ended sit out until `abandon`, if the env lets them."""


class RunsCondition(Protocol):
    """A run's stop condition, which answers once or for each lane."""

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> object: ...

    def _share_done(self) -> float | None: ...


class Run:
    """What `current_run()` returns. The built-in hooks use nothing else of a run.

    Attributes:
        step: Env steps so far, over all lanes.
        episodes: Episodes finished so far.
        finished: The episodes that ended on this step, in the order of their lanes.
        learning: False in an evaluation.
        parent: The enclosing run, or None.
        outermost: The run that encloses all others, which may be this one.
        error: The exception that is ending the run, or None.
        stopping: Whether the stop check has made this step the last.
        stopped_by: The single conditions that held at that check, as the user gave them.
        seed: The seed that it was given, or None.
        env: The whole env, even for a hook that is handed one lane or one player's view.
        traits: How that env is played.
        policy: What acts: the agent or, in an evaluation, its view.
        hooks: The run's own hooks, in order.
        stop_condition: What ends it.
        reset_condition: What ends its episodes early, or None.
        open_episodes: The episodes under way, for a hook that saves the run. None in `fit`.
        log_prefix: What the names that it logs begin with: "eval/" in a nested run, and
            "eval/<name>/" inside a named evaluation.
        replaying: Whether a resumed script is passing through a run that it had finished, whose
            files must stay as they are. `Checkpoint` sets it.
    """

    env: AbstractEnv
    traits: EnvTraits
    policy: AbstractPolicy
    hooks: Sequence[AbstractHook] = ()
    stop_condition: RunsCondition
    reset_condition: Any = None
    open_episodes: OpenEpisodes | None = None

    def __init__(self, parent: Run | None, learning: bool, seed: int | None) -> None:
        self.step = 0
        self.episodes = 0
        self.finished: Sequence[Episode] = ()
        self.learning, self.parent, self.seed = learning, parent, seed
        self.error: BaseException | None = None
        self.stopping = False
        self.stopped_by: list[Any] = []
        self.replaying: bool = parent is not None and parent.replaying
        self.log_prefix: str = "" if parent is None else parent.log_prefix or "eval/"
        self._entropy = seeds.fresh() if seed is None else seed
        self._nested = (0, 0)  # A step, and how many runs have been started within it.
        self._stop_wrappers: list[Callable[[StopCheck], StopCheck]] = []
        self._exits: list[tuple[bool, Callable[[], object]]] = []
        self._finishing = False
        self._starts: list[Callable[[], object]] | None = []
        self._resume: Callable[[], bool] | None = None
        self._between_steps: list[Callable[[], object]] = []
        self._owners: list[object] = []  # Whose each of those is.
        self._call_wrappers: list[CallWrapper] = [] if parent is None else [*parent._call_wrappers]

    @property
    def outermost(self) -> Run:
        return self if self.parent is None else self.parent.outermost

    @property
    def progress(self) -> float | None:
        """How far the run is towards its stop condition, from 0 to 1, if that can be known."""
        return None if (share := self.stop_condition._share_done()) is None else min(share, 1.0)

    def log(self, name: str, value: object) -> None:
        """Send a number to every logging hook of this run and of the enclosing ones.

        It is logged at the outermost run's step. From a nested run, the name gains `eval/`. Text,
        an array, an image or a matplotlib figure goes only to the loggers that can show it. An
        image is Pillow's, a uint8 array of (height, width), or an array with 1, 3 or 4 channels,
        first or last, that holds uint8 or floats from 0 to 1.
        """
        if not isinstance(name, str):
            raise UsageTypeError(f"log takes a name and then a number, got {name!r} first.")
        logged, step = _loggable(name, value), self.outermost.step
        if not hasattr(self, "env"):
            raise UsageError(f"This run has ended, so {name!r} would be logged nowhere.")
        for run in outwards(self):
            for hook in walk(run.hooks):  # Line-ups and lanes may add some while the run goes on.
                if not isinstance(logged, float):
                    show_media(hook, self.logged_name(name), logged, step)
                elif overrides(hook, AbstractHook, "on_log"):
                    hook.on_log(self.logged_name(name), logged, step)

    def logged_name(self, name: str) -> str:
        """The name under which this run logs `name`."""
        prefix = self.log_prefix
        return name if name.startswith(prefix) else prefix + name.removeprefix("eval/")

    def episode_in(self, lane: int) -> Episode:
        """The episode that ended in `lane` on this step."""
        finished = self.finished
        place = bisect.bisect_left(finished, (lane,)) if len(finished) > 1 else 0
        if place < len(finished) and finished[place].lane == lane:
            return finished[place]
        raise UsageError(f"No episode ended in lane {lane} on this step.")

    def next_seed(self) -> int:
        """A new seed that the run's own fixes, as each nested run gets."""
        step, place = self._nested
        place = place if step == self.step else 0
        self._nested = self.step, place + 1
        return seeds.derive(self._entropy, seeds.Stream.NESTED, self.step, place)

    def between_steps(self, callback: Callable[[], object], *, hook: object = None) -> None:
        """Have `callback` called when a step is wholly over, its stop check included.

        Nothing is half done at that point, so it is where a run can be saved. After the last step,
        `stopping` is true. `hook` tells `around_calls` whose the callback is, if it is not that
        hook's method.
        """
        owner = getattr(callback, "__self__", callback) if hook is None else hook
        self._owners.append(owner)
        self._between_steps.append(wrapped_call(self, owner, callback))

    def around_calls(self, wrap: CallWrapper) -> None:
        """Wrap what the loop calls, here and in the runs nested here. Call it in `pre_experiment`.

        `wrap(part, call)` returns what the loop is to call instead. The part is "env", "acting",
        "learning" or a hook.
        """
        self._call_wrappers.append(wrap)
        self._between_steps[:] = list(map(wrap, self._owners, self._between_steps))

    def on_resume(self, restore: Callable[[], bool]) -> None:
        """Have `restore` called once all parts have had their `pre_experiment`.

        It may put the run back to a saved `position`, and returns whether the stop conditions had
        already counted that step. If they hold there, the run takes no further step.
        """
        self._resume = restore

    def around_stop(self, wrap: Callable[[StopCheck], StopCheck]) -> None:
        """Change the decision to stop. Call it in `pre_experiment`.

        Once all parts have had their `pre_experiment`, `wrap` gets the stop check, and returns
        what the loop is to ask instead. If it moves `position`, the run goes on at that check.
        """
        self._stop_wrappers.append(wrap)

    def on_start(self, callback: Callable[[], object], *, early: bool = False) -> None:
        """Have `callback` called after every `pre_experiment`, and after a resume.

        With `early`, it comes before the other callbacks. If that moment is past, it is called at
        once.
        """
        if self._starts is None:
            callback()
        else:
            self._starts.insert(0 if early else len(self._starts), callback)

    def on_exit(self, callback: Callable[[], object], *, early: bool = False) -> None:
        """Have `callback` called once the hooks have had `post_experiment`, even after an error.

        With `early`, it comes after the agent's `post_experiment` and before the hooks', and the
        signal or deadline that stopped this run does not end the runs that it starts.
        """
        if (early, callback) not in self._exits:
            self._exits.append((early, callback))

    @property
    def position(self) -> Position:
        """Where the run stands, as plain data. Assign it to go back there."""
        return self.step, self.episodes, self.finished, self._entropy, self._nested

    @position.setter
    def position(self, position: Position) -> None:
        self.step, self.episodes, finished, self._entropy, self._nested = position
        self.finished = tuple(Episode(*episode) for episode in finished)

    def __repr__(self) -> str:
        return f"Run(step={self.step}, episodes={self.episodes}, learning={self.learning})"


def outwards(run: Run | None) -> Iterator[Run]:
    """`run`, and each one that encloses it."""
    while run is not None:
        yield run
        run = run.parent


def wrapped_stop(run: Run, check: StopCheck) -> StopCheck:
    """`check`, within what the hooks have put round it."""
    while run._stop_wrappers:
        check = run._stop_wrappers.pop(0)(check)
    return check


def calls_between_steps(run: Run) -> list[Callable[[], object]]:
    """The list that `between_steps` adds to."""
    return run._between_steps


def wrapped_call(run: Run, part: object, call: Callable[..., Any]) -> Callable[..., Any]:
    """A call of `part`, within what the hooks have put round it."""
    for wrap in run._call_wrappers:
        call = wrap(part, call)
    return call


def start(run: Run, check_stop: Callable[[bool], None]) -> None:
    """Let a hook resume the run, call what `on_start` has been given, and see if it is over."""
    is_checked = run._resume is not None and run._resume()
    callbacks, run._starts = run._starts, None
    for callback in callbacks or ():
        callback()
    if run.step:
        check_stop(is_checked)


def exit_calls(run: Run, early: bool) -> Iterator[Callable[[], object]]:
    """What `on_exit` has been given, up to the moment when each is due."""
    run._finishing = early
    yield from (callback for is_early, callback in run._exits if is_early == early)
    run._finishing = False
    run._exits = [entry for entry in run._exits if entry[0] != early]


def interrupters(parent: Run) -> list[RunsCondition]:
    """The stop conditions whose signal or deadline ends a run that starts inside `parent`."""
    return [run.stop_condition for run in outwards(parent) if not run._finishing]


def as_number(name: str, value: Any) -> float:
    """A logged value as a float."""
    try:
        if not isinstance(value, str):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise UsageTypeError(f"{name} must be one number, got {value!r}.")


def _loggable(name: str, value: Any) -> float | Media:
    if isinstance(value, str):
        return value
    with contextlib.suppress(UsageTypeError):
        return as_number(name, value)
    if hasattr(figure := getattr(value, "figure", value), "savefig"):  # Axes have one.
        return cast(Media, figure)
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    if hasattr(value, "getbands"):  # Pillow's image, which may hold indices into a palette.
        value = value.convert("RGB")
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if (array := np.array(value)).dtype.kind in "biuf":
            return array
    raise UsageTypeError(
        f"{name} must be a number, text, an array, an image or a figure, got {value!r}."
    )


class _Active(threading.local):
    run: Run | None = None


active = _Active()


def current_run() -> Run:
    """The innermost run under way on this thread."""
    if (run := active.run) is None:
        raise UsageError(
            "No run is under way on this thread. Call current_run() from a hook, a policy or an "
            "env. An env in a worker process can't reach the run, so have it report through info()."
        )
    if (used := uses.get()) is not None:
        used.add(THE_RUN)
    return run


def is_replaying() -> bool:
    """Whether a run is under way, and is `replaying`."""
    return active.run is not None and active.run.replaying
