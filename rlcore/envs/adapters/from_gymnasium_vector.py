"""The backend for a Gymnasium vector env, in any of its three autoreset modes."""

from __future__ import annotations

import os
import warnings
from contextlib import suppress
from types import GeneratorType
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.utils import maybe_parse_reset_bounds
from gymnasium.spaces import Dict, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList, NormalizeObservation

from rlcore._base import seeds, trees
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.copying import twin_of
from rlcore._persist.names import stored
from rlcore._persist.state import Saved, equal
from rlcore._persist.values import is_tensor
from rlcore.envs import masks, spaces
from rlcore.envs.adapters import foreign, plain_data, reset_options
from rlcore.envs.adapters.from_gymnasium import MASK_METHODS, GymnasiumEnv, refuse_action_wrappers
from rlcore.envs.base import AbstractEnv, NoSuchAttributeError, is_masked
from rlcore.envs.vector import answers, attributes
from rlcore.envs.vector.backend import Backend, LaneSpaces
from rlcore.envs.vector.batch import Columns, LaneBatch, where
from rlcore.envs.vector.devices import on_host, to_numpy, torch_device
from rlcore.envs.vector.infos import Infos
from rlcore.envs.vector.patience import Patience

_OF_ENVS = SyncVectorEnv, AsyncVectorEnv
"""The kinds that hold an env for each lane. Any other is called native."""
_USE_MAKE_VEC = "Build the lanes with rlcore's make_vec, with any wrappers inside its function."


@stored(
    next_seed="_next_seed",
    ended="_ended",
    fresh="_fresh",
    upcoming="_upcoming",
    reset_keys="_reset_keys",
    extra=["layers", "reset_options", "device"],
    optional=["reset_options", "device"],
)
class GymnasiumBackend(Backend):
    """Shows each lane's final state until the loop resets it, whenever Gymnasium does so.

    A bare Sync or Async env resets single lanes on request. Any other may ignore `reset_mask`,
    or have wrappers that mishandle it, so unless it has autoreset disabled we wait for its own.
    Only an episode that we cut short is reset through the wrappers that are known to allow it.
    """

    _restored_whole = resets_itself = True
    _copies_will_be_reset = _has_started = False
    _FIXED = "env", "_mode", "_mask_method", "_patience"
    _unsaved = (*_FIXED, "_changes", "_options", "_has_started")

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        # Our `info()` gives a list by lane anyway.
        self.env: Any = env.env if isinstance(env, DictInfoToList) else env
        _require_batched_api(env)
        states, actions, core = env.single_observation_space, env.single_action_space, env.unwrapped
        super().__init__(env.num_envs, LaneSpaces({None: states}, {None: actions}))
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(core, "autoreset_mode", None) or declared)
        if isinstance(core, SyncVectorEnv) and isinstance(core.env_fns, GeneratorType):
            core.env_fns = []  # Gymnasium 1.3 keeps a spent generator, which can't be copied.
        self._mask_method: str | None = None
        if isinstance(core, _OF_ENVS) and masks.choice_sizes(core.single_action_space):
            self._mask_method = next(filter(self._all_have, MASK_METHODS), None)
        self._patience = Patience()
        self._changes: list[tuple[str, Any, list[int]]] = []
        self._options: list[reset_options.Options] = []  # For each lane, once any has had some.
        self._next_seed: int | list[int] | None = None
        self._ended = np.zeros(self.n, bool)  # Gymnasium will reset these on its next step.
        self._fresh = np.zeros(self.n, bool)  # Gymnasium has just reset these.
        self._upcoming: Columns | None = None  # What the fresh lanes show once we reset them.
        self._reset_keys: list[str] = []  # What the info of an episode's start holds.

    def seed(self, seed: int) -> None:
        # Given one seed, Gymnasium counts up from it, so runs seeded 0 and 1 would share lanes.
        derived = [seeds.derive(seed, seeds.Stream.LANE, lane) for lane in range(self.n)]
        self._next_seed = derived if isinstance(self.env.unwrapped, _OF_ENVS) else derived[0]
        self.spaces.actions[None].seed(seeds.derive(seed, seeds.Stream.SPACE))

    def reset(self, batch: LaneBatch | None, lanes: np.ndarray) -> LaneBatch:
        ready, waiting, core = lanes & self._fresh, lanes & ~self._fresh, self.env.unwrapped
        # Without shared memory, a worker resets an ended lane on its next step whatever we do.
        is_unshared = isinstance(core, AsyncVectorEnv) and not core.shared_memory
        stuck = self._ended & (is_unshared and self._mode is AutoresetMode.NEXT_STEP)
        if batch is None or self._needs_restart(lanes, stuck):
            self._release(stuck)
            return _batch_of(self._restart())
        columns = batch.columns[None]
        if self._upcoming is not None and ready.any():
            columns = _after_reset(columns, self._upcoming, ready)
        now = waiting & ~(stuck if self._resets_on_request() else self._ended)
        if self._options:  # Gymnasium's own resets pass none.
            now |= lanes & [options is not None for options in self._options]
        if now.any() and self._can_reset_lanes():
            self._release(stuck & now)
            columns = self._reset_lanes(columns, now)
            self._ended, ready = self._ended & ~now, ready | now
        self._fresh = self._fresh & ~lanes
        self.active = np.where(lanes, ready, self.active)
        return _batch_of(columns)

    def _release(self, stuck: np.ndarray) -> None:
        """Have the marked workers take the step that they would otherwise spend on a reset."""
        for lane in stuck.nonzero()[0]:
            pipe = (core := self.env.unwrapped).parent_pipes[lane]
            pipe.send(("step", spaces.placeholder(core.single_action_space)))
            pipe.recv()

    def _needs_restart(self, lanes: np.ndarray, stuck: np.ndarray) -> bool:
        """Whether to reset the whole env, which is the only way to pass it a seed."""
        if self._next_seed is not None or not self._has_started:
            return True
        if not lanes.all():
            return False
        if not (self._fresh.any() or stuck.any()):
            return True
        return not ((self._fresh | self._ended).all() or self._can_reset_lanes())

    def _restart(self) -> Columns:
        seed, given = self._next_seed, reset_options.as_keyword(self._options_of(0))
        try:
            state, info = self.env.reset(seed=seed, **given)
        except (TypeError, ValueError, OverflowError):
            # Envs written in C++, as ale-py's is, count up from the seed in 32 signed bits.
            if not isinstance(seed, int) or seed < (end := 2**31 - self.n):
                raise
            state, info = self.env.reset(seed=seed % end, **given)
        columns, self._reset_keys = self._read(state, info), list(info)
        if columns.legal is not None:
            refuse_action_wrappers(self, [w for stack in self._stacks()[:2] for w in stack[:-1]])
        columns = self._reset_lanes(columns, ~self._lanes_with(self._options_of(0)), seed=seed)
        self._next_seed, self._has_started, self.active = None, True, np.ones(self.n, bool)
        self._ended, self._fresh = np.zeros((2, self.n), bool)
        return columns

    def _reset_lanes(self, columns: Columns, lanes: np.ndarray, **seed: object) -> Columns:
        """Reset the marked lanes, in one call for all those that have the same options."""
        while lanes.any():
            options = self._options_of(int(lanes.argmax()))
            alike = lanes & self._lanes_with(options)
            sums = [  # Gymnasium's wrappers clear these in all lanes, which is undone below.
                (layer, name, value.copy())
                for layer in self.layers()[:-1]
                if type(layer).reset.__module__.startswith("gymnasium.")
                for name, value in vars(layer).items()
                if isinstance(value, np.ndarray) and value.shape == lanes.shape
            ]
            given = (reset_options.copied(options) or {}) | {"reset_mask": alike.copy()}
            new = self._read(*self.env.reset(options=given, **seed))
            for layer, name, old in sums:
                setattr(layer, name, np.where(alike, getattr(layer, name), old))
            columns, lanes = _after_reset(columns, new, alike), lanes & ~alike
        return columns

    def _options_of(self, lane: int) -> reset_options.Options:
        return self._options[lane] if self._options else None

    def _lanes_with(self, options: reset_options.Options) -> np.ndarray:
        if not self._options:
            return np.ones(self.n, bool)
        return np.array([own is options or equal(own, options) for own in self._options])

    def _set_options(self, value: object, lanes: list[int]) -> None:
        options, core, picked = reset_options.checked(value), self.env.unwrapped, set(lanes)
        if options is None and not self._options:
            return
        if "reset_mask" in (options or ()):
            raise UsageError("reset_options can't hold a reset_mask; use env.reset(lanes).")
        is_for_all = len(lanes) == self.n
        if is_for_all and type(core).__module__ == "gymnasium.envs.classic_control.cartpole":
            # It resets lanes only by itself, but within bounds that can be moved.
            core.low, core.high = maybe_parse_reset_bounds(options, -0.05, 0.05)
        elif not (self._can_reset_lanes() and (is_for_all or isinstance(core, _OF_ENVS))):
            why = "resets its lanes by itself, where these reset_options can't reach"
            raise UsageError(f"{self!r} {why}. {_USE_MAKE_VEC}")
        self._options = [
            reset_options.copied(options) if lane in picked else self._options_of(lane)
            for lane in range(self.n)
        ]

    def _resets_on_request(self) -> bool:
        return isinstance(self.env, _OF_ENVS) or self._mode is AutoresetMode.DISABLED

    def _can_reset_lanes(self) -> bool:
        """Whether resetting some lanes is known to leave the others as they are."""
        if self._resets_on_request():
            return True
        *wrappers, core = self.layers()
        methods = (method for layer in wrappers for method in (layer.reset, layer.step))
        are_known = all(method.__module__.startswith("gymnasium.") for method in methods)
        normalizes = any(isinstance(layer, NormalizeObservation) for layer in wrappers)
        return isinstance(core, _OF_ENVS) and are_known and not normalizes

    def require_lane_resets(self) -> None:
        if not self._can_reset_lanes():
            why = "can't reset one lane in mid-episode while the others go on"
            raise UsageError(f"{self!r} {why}. {_USE_MAKE_VEC}")

    def _stacked(self, space: spaces.AnySpace, actions: Any) -> Any:
        """Gymnasium's spaces don't contain a member of a wider dtype."""
        actions = super()._stacked(space, actions)
        is_other = type(actions) is np.ndarray and space.shape is not None
        return spaces.cast(space, actions) if is_other and actions.dtype != space.dtype else actions

    def step(self, batch: LaneBatch, actions: Any) -> LaneBatch:
        if not self._has_started:
            raise UsageError(f"This copy of {self!r} can't act yet; call reset() first.")
        state, paid, terminated, truncated, info = self._step(actions)
        reward = answers.numbers(self, "reward", paid if is_tensor(paid) else np.ravel(paid), float)
        terminated = answers.numbers(self, "terminated", terminated, bool)
        truncated = answers.numbers(self, "truncated", truncated, bool)
        ended, outcome = to_numpy(terminated | truncated), (reward, terminated, truncated)
        now = self._upcoming = self._read(state, info)
        if self._mode is AutoresetMode.SAME_STEP:
            self._fresh = ended
            if ended.any():
                now = self._final(now, info, ended)
                self._upcoming.info = Infos(_first_infos(info), self.n)
        else:
            self._fresh, self._ended = self._ended, ended
        if not self.active.all():
            outcome = where(self.active, outcome, (0.0, False, False))
        return _batch_of(Columns(now.state, *outcome, now.playing, now.legal, now.info))

    def _step(self, action: object) -> Any:
        env = self.env
        if type(env) is not AsyncVectorEnv or os.name != "posix":
            return env.step(action)
        env.step_async(action)
        lanes = {pipe.fileno(): [lane] for lane, pipe in enumerate(env.parent_pipes)}
        self._patience.wait(lanes, self._kill_workers, is_step=True)
        return env.step_wait()

    def _kill_workers(self) -> None:
        for process in self.env.processes:
            process.kill()
            process.join()
        self.env.closed = True

    def _read(self, state: object, info: dict[str, Any]) -> Columns:
        no, legal = np.zeros(self.n, bool), self._legal(state, info, self._mask_method)
        state = self._copied(self.spaces.states[None], state)
        self.device = next((leaf.device for leaf in trees.leaves(state) if is_tensor(leaf)), None)
        return Columns(state, np.zeros(self.n), no, no, ~no, legal, Infos(info, self.n))

    def _copied(self, space: spaces.AnySpace, states: Any) -> Any:
        """A copy of Gymnasium's batch, which for states of changing size is a tuple by lane."""
        if space.shape is not None or is_tensor(states):
            return answers.array_copy(states)
        if isinstance(space, Dict | Tuple):
            return spaces.map_parts(self._copied, space, states)
        return np.fromiter(states, object, self.n)

    def _legal(self, state: object, info: dict[str, Any], method: str | None = None) -> Any:
        space, mask = self.spaces.actions[None], foreign.find_mask(state, info)
        if mask is None and method:
            mask = list(self.env.unwrapped.call(method))
        if mask is None or not masks.choice_sizes(space):
            return None
        if "_action_mask" in info and (isinstance(mask, dict) or not info["_action_mask"].all()):
            anything = np.ones(masks.mask_size(space), bool)  # For the lanes that show none.
            mask = [own.get("action_mask", anything) for own in Infos(info, self.n)]
        mask = mask != 0 if is_tensor(mask) else mask
        return answers.legal_by_masks(self, space, mask, "The env's action_mask")

    def with_legal_sets(self, batch: LaneBatch) -> LaneBatch:
        anything = np.ones(masks.mask_size(self.spaces.actions[None]), bool)

        def read_again(columns: Columns) -> Columns:
            shown = [info.get("action_mask", anything) for info in columns.info]
            info = {} if all(mask is anything for mask in shown) else {"action_mask": shown}
            return columns.replace(legal=self._legal(columns.state, info, self._mask_method))

        self._upcoming = self._upcoming and read_again(self._upcoming)
        return _batch_of(read_again(batch.columns[None]))

    def _final(self, now: Columns, info: dict[str, Any], ended: np.ndarray) -> Columns:
        """`now`, with what the lanes that were reset in this very step had last shown."""
        state, last = info["final_obs"], info.get("final_info", {})
        if not any(map(is_tensor, trees.leaves(state))):  # It has an entry for each ended lane.
            rows = [on_host(state[i if ended[i] else ended.argmax()]) for i in range(self.n)]
            state = spaces.stack(self.spaces.states[None], rows)
        # The rest of `info` holds the next episodes' first infos, and what vector wrappers add.
        infos = _without(info, {"action_mask", *self._reset_keys, *last}) | last
        legal = None if now.legal is None else self._legal(state, last)
        final = now.replace(state=state, legal=legal, info=Infos(infos, self.n))
        final.observe_only(ended, now)
        return final

    def get_attr(self, lanes: list[int], name: str) -> list[Any]:
        core = self.env.unwrapped
        if name == reset_options.NAME:
            return [self._options_of(lane) for lane in lanes]
        if isinstance(core, SyncVectorEnv):
            return [GymnasiumEnv(core.envs[lane]).get_attr(name) for lane in lanes]
        if isinstance(owner := self._owner(name), AsyncVectorEnv):
            values = owner.call("get_wrapper_attr", name)
            return [values[lane] for lane in lanes]
        return attributes.split(getattr(owner, name), self.n, lanes)

    def set_attr(self, batch: LaneBatch | None, lanes: list[int], name: str, value: object) -> Any:
        core = self.env.unwrapped
        if name == reset_options.NAME:
            self._set_options(value, lanes)
        elif isinstance(core, SyncVectorEnv):
            for lane in lanes:
                GymnasiumEnv(core.envs[lane]).set_attr(name, attributes.own_copy(value))
        elif isinstance(core, AsyncVectorEnv):
            values = self.get_attr(list(range(self.n)), name)
            core.set_attr(name, [value if i in lanes else old for i, old in enumerate(values)])
            self._changes.append((name, value, lanes))
        else:
            attributes.assign(self._owner(name), name, value, self.n, lanes)
        return batch

    def call(self, lanes: list[int], name: str, /, *args: object, **kwargs: object) -> list[Any]:
        core = self.env.unwrapped
        if isinstance(core, SyncVectorEnv):
            if name != "render" and hasattr(AbstractEnv, name):
                raise UsageError(f"Call {name}() on the whole of {self!r}, not on its lanes.")
            return [GymnasiumEnv(core.envs[lane]).call(name, *args, **kwargs) for lane in lanes]
        if not isinstance(owner := self._owner(name), AsyncVectorEnv):
            results = getattr(owner, name)(*args, **kwargs)
        elif len(lanes) == self.n or name == "render":
            results = owner.call(name, *args, **kwargs)
        else:
            raise UsageError("AsyncVectorEnv calls a method in all lanes or none; use make_vec.")
        return attributes.split(list(results) if type(results) is tuple else results, self.n, lanes)

    def _all_have(self, name: str) -> bool:
        return all(self.env.unwrapped.call("has_wrapper_attr", name))

    def _owner(self, name: str) -> object:
        """The outermost layer of a native env that has an attribute, or an `AsyncVectorEnv`."""
        if not isinstance(core := self.env.unwrapped, AsyncVectorEnv):
            owners = [layer for layer in self.layers() if hasattr(layer, name)]
        else:  # An error in the workers would end them, so they are asked first.
            owners = [core] if self._all_have(name) else []
        if not owners:
            raise NoSuchAttributeError(f"{self!r} has no attribute {name!r}.")
        return owners[0]

    def will_be_masked(self) -> bool:
        if self._mask_method or not masks.choice_sizes(self.spaces.actions[None]):
            return self._mask_method is not None
        if isinstance(core := self.env.unwrapped, AsyncVectorEnv):
            with GymnasiumEnv(core.env_fns[0]()) as env:
                return is_masked(self._hand_options(env, 0))
        with suppress(TypeError), foreign.copies_will_be_reset(self):
            given = reset_options.as_keyword(self._options_of(0))
            twin = twin_of(self, self.copy_memo())
            return foreign.find_mask(*twin.env.reset(seed=None, **given)) is not None
        return False  # It can't be copied, so only its own reset will show a mask.

    def copy_lane(self, lane: int) -> AbstractEnv | None:
        if isinstance(self.env, SyncVectorEnv):
            with foreign.copies_will_be_reset(one := GymnasiumEnv(self.env.envs[lane])):
                return self._hand_options(one.copy(), lane)
        if not isinstance(self.env, AsyncVectorEnv):
            return None  # Its wrappers and physics exist only for all lanes.
        env = GymnasiumEnv(self.env.env_fns[lane]())
        for name, value, lanes in self._changes:
            if lane in lanes:
                env.set_attr(name, attributes.own_copy(value))
        return self._hand_options(env, lane)

    def _hand_options(self, env: GymnasiumEnv, lane: int) -> GymnasiumEnv:
        if (options := self._options_of(lane)) is not None:
            env.set_attr(reset_options.NAME, options)
        return env

    def copy_memo(self) -> dict[int, Any]:
        factories = getattr(self.env.unwrapped, "env_fns", None)
        return {id(factories): factories}  # A copy never calls them, and they may hold anything.

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self.env.unwrapped, AsyncVectorEnv):
            raise TypeError("an AsyncVectorEnv's workers can't be copied")
        outer, *lanes = self._stacks()
        carried = {
            lane: plain_data.Carried(stack)
            for lane, stack in enumerate(lanes)
            if plain_data.is_rebuilt(stack) or plain_data.copies_itself(stack[-1])
        }
        state = vars(self) | {"env": plain_data.without_display(outer), "carried": carried}
        state.pop("_copies_will_be_reset", None)
        rebuilt = (lanes[lane] for lane, own in carried.items() if own.is_rebuilt)
        if self._has_started and any(map(plain_data.holds_more_than_data, rebuilt)):
            state["_has_started"] = False
            if not self._copies_will_be_reset:
                warnings.warn(
                    f"A copy of {self!r} can't go on in mid-episode, and needs a reset(). Copies "
                    "of make_vec's lanes can.",
                    stacklevel=2,
                )
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        carried = state.pop("carried")
        vars(self).update(state)
        _, *lanes = self._stacks()
        for lane, own in carried.items():
            own.give_to(lanes[lane])

    def _stacks(self) -> list[list[Any]]:
        """The layers of the vector env, and then those of each env that it holds."""
        envs = self.env, *getattr(self.env.unwrapped, "envs", ())
        return [foreign.foreign_layers(env) for env in envs]

    def unstorable(self) -> str | None:
        outer, *lanes = self._stacks()
        if isinstance(outer[-1], AsyncVectorEnv):
            return "AsyncVectorEnv"
        # Gymnasium's lanes can't be replayed, so plain data must be all their state.
        return next(filter(None, map(plain_data.hidden_state, lanes or [outer])), None)

    def fresh_states(self) -> None:
        return None

    def _all_layers(self) -> list[Any]:
        return [layer for stack in self._stacks() for layer in stack]

    def _state_to_save(self) -> dict[str, Any]:
        layers = self._all_layers() if not self.unstorable() else None
        own: dict[str, Any] = {"layers": layers, "reset_options": list(self._options)}
        if self.device is not None:
            own["device"] = str(self.device)
        return super()._state_to_save() | own

    def _load_state(self, saved: Saved) -> None:
        self._options = saved.take("reset_options", list(self._options))  # New episodes need these.
        if saved.peek("layers") is None or self.unstorable():
            raise foreign.NotRestoredError(
                f"The lanes of {self!r} can't be restored mid-episode; make_vec's can."
            )
        foreign.restore_layers(self._all_layers(), saved)
        self._upcoming, self._has_started = None, True
        self.device = torch_device(name) if (name := saved.take("device")) else None
        super()._load_state(saved)

    def close(self) -> None:
        self.env.close()

    def __repr__(self) -> str:
        return f"VectorEnv({self.env!r})"

    def layers(self) -> list[Any]:
        return foreign.foreign_layers(self.env)


def _batch_of(columns: Columns) -> LaneBatch:
    return LaneBatch({None: columns}, has_tensors=columns.has_tensors())


def _after_reset(old: Columns, new: Columns, lanes: np.ndarray) -> Columns:
    """The columns `old`, in which the marked lanes show the start that they have in `new`."""
    columns = Columns(new.state, *old.outcome_without(lanes), new.playing, new.legal, new.info)
    columns.observe_only(lanes, old)
    return columns


def _first_infos(info: dict[str, Any]) -> dict[str, Any]:
    """The infos of a step with same-step autoreset, less the statistics of the ended episodes."""
    tables = (key for key, value in info.items() if isinstance(value, dict))
    return _without(info, {key for key in tables if info[key].keys() >= {"r", "l", "t"}})


def _without(info: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    """The infos without these keys, and without the flags that say which lanes have them."""
    left_out = keys | {f"_{key}" for key in keys}
    return {key: value for key, value in info.items() if key not in left_out}


def _require_batched_api(env: VectorEnv[Any, Any, Any]) -> None:
    if not (hasattr(env, "single_observation_space") and hasattr(env, "single_action_space")):
        raise UsageTypeError(
            f"{type(env).__name__} has no single_observation_space or single_action_space, which "
            "Gymnasium's vector envs must have. If it is SuperSuit's, pass the PettingZoo parallel "
            "env itself, or make_vec(lambda: parallel_env(), n) for several games at once: one "
            "agent then plays every seat."
        )
    size = getattr(env.unwrapped, "batch_size", env.num_envs)
    if type(env.unwrapped).__name__ == "AtariVectorEnv" and size != env.num_envs:
        raise UsageError(
            f"{env!r} steps {size} of its lanes at a time, and a run steps them all. Leave out "
            "its batch_size."
        )
