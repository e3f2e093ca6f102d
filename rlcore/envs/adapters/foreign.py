"""What the Gymnasium and PettingZoo adapters share: masks, true copies and saved state.

Box2D, MuJoCo, Atari and most PettingZoo envs deep-copy to a fresh env, not a twin. For those the
adapter notes the generators and small attributes before each reset, and the actions since.
Replaying them brings back what the simulator hides, as the observation confirms. All plain data is
then set to the original's.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from rlcore._base import runtime, seeds
from rlcore._base.checks import UsageError
from rlcore._persist import state as states
from rlcore._persist import values
from rlcore._persist.capturing import Replayed
from rlcore._persist.names import is_ours, stored, unsaved
from rlcore._persist.state import Saved
from rlcore.envs.adapters import entropy, plain_data, reset_options, simulators
from rlcore.envs.adapters.plain_data import Carried, copies_itself, hidden_state, without_display
from rlcore.envs.adapters.reset_options import Options
from rlcore.envs.base import AbstractEnv, Layer, Player, ask
from rlcore.envs.queries import any_mask_of, mask_of

MAX_REPLAY = 200_000
"""The longest episode whose actions are kept, so that an endless one does not fill the memory."""

_WILL_BE_RESET = "_copies_will_be_reset"


class NotRestoredError(UsageError):
    """An env could not be brought back to the middle of an episode."""


@contextmanager
def copies_will_be_reset(env: object) -> Iterator[None]:
    """Skip the replay in the copies that are made of `env` in this block."""

    def is_adapter(place: values.Place) -> bool:
        return hasattr(type(place.value), _WILL_BE_RESET)

    def may_hold_one(place: values.Place) -> bool:
        held = place.value
        is_ours_or_env = is_ours(type(held)) or isinstance(held, AbstractEnv)
        is_our_list = type(held) is list and is_ours(type(place.holder))
        return (is_ours_or_env or is_our_list) and not is_adapter(place)

    adapters = [place.value for place in values.walk(env, may_hold_one) if is_adapter(place)]
    for adapter in adapters:
        vars(adapter)[_WILL_BE_RESET] = True
    try:
        yield
    finally:
        for adapter in adapters:
            vars(adapter).pop(_WILL_BE_RESET, None)


def find_mask(observation: object, info: object) -> Any:
    """The mask in a step's info or observation, or None."""
    for place in (info, observation):
        if isinstance(place, dict) and "action_mask" in place:
            return place["action_mask"]
    return None


def exported_info(env: AbstractEnv, player: Player = None) -> dict[str, Any]:
    """A copy of an env's info, with its mask where other libraries look for one."""
    info = copy.deepcopy(dict(ask(env.info, player)))
    try:
        mask = any_mask_of(env, player)
    except UsageError:  # No mask stands for these mixed actions.
        mask = mask_of(env, player)
    return info if mask is None else info | {"action_mask": mask.astype(np.int8)}


def foreign_layers(env: object) -> list[Any]:
    """A Gymnasium or PettingZoo env and all that it wraps, outermost first."""
    layers: list[Any] = [env]
    while layers[-1] is not (core := layers[0].unwrapped):
        inner = vars(layers[-1]).get("env", vars(layers[-1]).get("aec_env"))
        layers.append(core if inner is None else inner)
    return layers


def restore_layers(layers: list[Any], saved: Saved) -> None:
    """Restore the layers of a foreign env from the key "layers"."""
    if "layers" in saved and len(layers) != (depth := len(saved.peek("layers"))):
        raise UsageError(
            f"The saved env had {depth - 1} wrappers, and {layers[0]} has {len(layers) - 1}. "
            "Build it the same way."
        )
    saved.take("layers", list(layers))


@stored(
    started="_started",
    next_seed="_next_seed",
    reseeds="_reseeds",
    extra=["start", "events", "layers", "physics", "reset_options"],
    optional=["start", "events", "layers", "physics", "reset_options"],
)
class ForeignEnv(Layer):
    """An adapter around `self.env`, an env of another library."""

    env: Any
    _unsaved = ("env", "_stack", "_replays", "_start", "_events", "_heavy", "_options", "_older")
    _older: frozenset[int] = frozenset()
    """The ids of the iterators that the env held before its latest reset."""
    _copies_will_be_reset = False
    _reseeds: bool | None = None
    _options: Options = None

    def __init__(self, env: object) -> None:
        self.env = env
        self._stack = foreign_layers(env)
        self._replays = True  # Until the first reset shows that plain attributes are enough.
        self._started = False
        self._next_seed: int | None = None
        self._reseeds = None  # Whether each reset needs a seed; the first without one shows it.
        self._start: dict[str, Any] | None = None
        self._events: list[Any] | None = None
        self._heavy: set[str] = set()

    @property
    def reset_options(self) -> Any:
        """What each reset passes as `options=`."""
        if self._options is None and (owner := self._inner_owner()) is not None:
            return owner.reset_options
        return self._options

    @reset_options.setter
    def reset_options(self, value: object) -> None:
        if (owner := self._inner_owner()) is not None:
            owner.reset_options = value
            value = value if isinstance(value, Mapping) else None
        self._options = reset_options.checked(value)

    def _inner_owner(self) -> Any:
        """The foreign layer that has an attribute of that name itself, if there is one."""
        name = reset_options.NAME
        return next((o for o in self._stack if name in vars(o) or hasattr(type(o), name)), None)

    def _reset(self, seed: int | None, options: Options) -> None:
        raise NotImplementedError

    def _step(self, action: object) -> None:
        raise NotImplementedError

    def _observation(self) -> Any:
        """What a replay must reproduce."""
        raise NotImplementedError

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._next_seed = seed

    def reset(self) -> None:
        if self._next_seed is not None or self._reseeds is False:
            self._begin(self._next_seed)
        elif self._reseeds or not self._begin_unseeded():
            self._begin(int(self.rng.integers(2**31)))

    def _begin(self, seed: int | None) -> None:
        if self._replays:
            given = {"seed": seed, "options": reset_options.copied(self._options)}
            self._start, self._events = self._before_reset() | given, []
        lasting = set() if self._started else plain_data.idle_handles(self._stack)
        self._reset(seed, self._options)
        if seed is not None or not self._started:
            if not self._started and not hidden_state(self._stack, lasting):
                self._replays, self._start, self._events = False, None, None
            self._next_seed, self._started = None, True
            runtime.restore_quick_attributes(*self._layers())

    def _begin_unseeded(self) -> bool:
        """Reset with no seed. If the env takes one from the system, undo it and return False."""
        before, had_started = self._before_reset(), self._started
        known = entropy.generators_in(self._stack)
        self._begin(None)
        new = (rng for key, rng in entropy.generators_in(self._stack).items() if key not in known)
        if lost := any(map(entropy.is_unseeded, new)):
            self._go_back(before)
        if had_started:  # Any env may make its generator at its first reset.
            self._reseeds = lost
        return not lost

    def _before_reset(self) -> dict[str, Any]:
        """What the next episode depends on, as far as that is cheap to take."""
        core = self._stack[-1]
        getattr(core, "np_random", None)  # Gymnasium makes it on first use.
        layers, self._older = plain_data.light_state(self._stack, self._heavy)
        return {"layers": layers, "emulator": simulators.emulator_state(core)}

    def _go_back(self, start: Mapping[str, Any]) -> None:
        states.restore(list(self._stack), start["layers"])
        simulators.set_emulator_state(self._stack[-1], start.get("emulator"))

    def act(self, action: object) -> None:
        self._step(action)
        if self._replays:
            self._note(action)

    def _note(self, event: object) -> None:
        if self._events is not None and len(self._events) < MAX_REPLAY:
            self._events.append(event if type(event) is int else copy.deepcopy(event))
        else:
            self._events = None

    def set_attr(self, name: str, value: object) -> None:
        super().set_attr(name, value)
        # The options act only at a reset, and an episode keeps those that it began with.
        if self._replays and (name != reset_options.NAME or self._inner_owner() is not None):
            self._note({"set attribute": name, "to": value})

    def _replay(self, put_data: Callable[[], object]) -> None:
        """Play the episode again up to the adapter's step, and then give the env its plain data."""
        cls: type = type(self)
        self._observation()
        own = {k: copy.copy(v) for k, v in vars(self).items() if k not in unsaved(cls)}
        own["_options"] = self._options
        expected, failure = copy.deepcopy(self._observation()), None
        try:
            with seeds.globals_kept():
                is_same = self._play_again() and simulators.shows_the_same(
                    self._stack[-1], expected, self._observation()
                )
        except Exception as error:  # An env that has gone another way may fail in any way.
            is_same, failure = False, error
        put_data()
        vars(self).update(own)
        # Where the plain data is all there is, it does not matter how the replay went.
        if not is_same and (failure or plain_data.holds_more_than_data(self._stack)):
            raise NotRestoredError(
                f"Replaying the episode of {self!r} did not lead to the same observation, so it "
                "can't be copied or restored mid-episode. Draw its randomness from self.np_random, "
                "and change it only through act() and set_attr()."
            ) from failure

    def _play_again(self) -> bool:
        if self._start is None:
            return False
        self._go_back(self._start)
        self._reset(self._start["seed"], self._start.get("options"))
        for event in self._events or ():
            if _is_assignment(event):
                if "to" in event:  # A function is missing from a state_dict().
                    super().set_attr(event["set attribute"], copy.deepcopy(event["to"]))
            else:
                self._step(event)
        return self._events is not None

    def _state_to_save(self) -> dict[str, Any]:
        self._observation()  # Some adapters observe only when asked, and a replay needs it.
        live = super()._state_to_save() | {"reset_options": self._options}
        if not self._replays:
            return live | {"layers": list(self._stack)}
        return live | {
            "layers": Replayed(list(self._stack), self._older),
            "physics": simulators.physics(self._stack[-1]),
            "start": self._start,
            "events": self._events,
        }

    def _load_state(self, saved: Saved) -> None:
        layers, replays = saved.split("layers"), "start" in saved
        is_due = replays and id(self) not in saved.restorer.replayed
        if is_due:  # The episode may have read data that is too large to note at each reset.
            layers.rehearse("layers", list(self._stack))
        # What a state_dict() lacks of the options, such as a function, is as the script made it.
        scripts = {"options": reset_options.copied(self._options)}
        self._options = saved.take("reset_options", self._options)
        self._start = saved.take("start", scripts) if replays else None
        self._events = saved.take("events")
        simulators.set_physics(self._stack[-1], saved.take("physics") or {})
        super()._load_state(saved)
        self._replays = replays or not self._started
        if is_due and self._started:
            saved.restorer.replayed.add(id(self))
            self._replay(lambda: restore_layers(self._stack, layers))
        else:
            restore_layers(self._stack, layers)

    def __getstate__(self) -> dict[str, Any]:
        self._observation()
        state = {k: v for k, v in vars(self).items() if k not in ("_stack", "_older")}
        core = self._stack[-1]
        if copies_itself(core) or (self._replays and plain_data.is_rebuilt(self._stack)):
            state["carried"] = Carried(self._stack)
        if not isinstance(core, EzPickle):
            state["env"] = without_display(self._stack)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        carried, will_be_reset = state.pop("carried", None), state.pop(_WILL_BE_RESET, False)
        vars(self).update(state, _stack=foreign_layers(state["env"]))
        if carried is not None:
            carried.give_to(self._stack)
            if carried.is_rebuilt and self._started and not will_be_reset:
                self._replay(lambda: carried.put_data(self._stack))

    def render(self) -> Any:
        core = self._stack[-1]
        if getattr(core, "render_mode", None) is not None:
            return self.env.render()
        if "rgb_array" not in getattr(core, "metadata", {}).get("render_modes", ()):
            return None
        core.render_mode = "rgb_array"  # For this frame only, so that any env can be recorded.
        try:
            return core.render()
        finally:
            core.render_mode = None

    def close(self) -> None:
        self.env.close()

    def _layers(self) -> list[Any]:
        return [self, *vars(self).get("_stack", ())]


def _is_assignment(event: object) -> bool:
    return isinstance(event, dict) and "set attribute" in event
