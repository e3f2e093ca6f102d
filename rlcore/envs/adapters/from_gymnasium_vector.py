"""The backend for a Gymnasium vector env, in any of its three autoreset modes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from types import GeneratorType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList

from rlcore._base import seeds, trees
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist import state as states
from rlcore._persist.copying import twin_of
from rlcore._persist.names import stored
from rlcore._persist.state import Saved
from rlcore._persist.values import is_tensor
from rlcore.envs import masks, spaces
from rlcore.envs.adapters import foreign, plain_data, reset_options
from rlcore.envs.adapters import vector_resets as resets
from rlcore.envs.adapters.from_gymnasium import MASK_METHODS, GymnasiumEnv, refuse_action_wrappers
from rlcore.envs.adapters.reset_options import Options
from rlcore.envs.base import AbstractEnv, NoSuchAttributeError, is_masked
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector import answers, attributes
from rlcore.envs.vector.backend import Backend, LaneSpaces
from rlcore.envs.vector.base import VectorEnv
from rlcore.envs.vector.batch import Columns, LaneBatch, legal_where, where
from rlcore.envs.vector.devices import on_host, to_numpy, torch_device
from rlcore.envs.vector.infos import Infos, MixedInfos, final_infos, first_infos, mixed_infos
from rlcore.envs.vector.patience import Patience


def from_gymnasium_vector(env: gymnasium.vector.VectorEnv[Any, Any, Any]) -> VectorEnv:
    """A Gymnasium vector env as a `VectorEnv`."""
    return VectorEnv(GymnasiumBackend(env))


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

    _restored_whole = True
    _copies_will_be_reset = False
    _unsaved = (
        "env",
        "_mode",
        "_resets_lanes",
        "_mask_method",
        "_changes",
        "_patience",
        "_options",
        "_has_started",
        "_states",
        "_actions",
    )
    _has_started = False
    _options: Sequence[Options] = ()

    def __init__(self, env: gymnasium.vector.VectorEnv[Any, Any, Any]) -> None:
        if isinstance(env, DictInfoToList):  # We give a list by lane ourselves.
            env = env.env
        _require_batched_api(env)
        self.env: Any = env
        self._patience = Patience()
        core = env.unwrapped
        self._mode = AutoresetMode(
            getattr(core, "autoreset_mode", None)
            or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        )
        if isinstance(core, SyncVectorEnv) and isinstance(core.env_fns, GeneratorType):
            core.env_fns = []  # Gymnasium 1.3 keeps a spent generator, which can't be copied.
        bare = isinstance(env, SyncVectorEnv | AsyncVectorEnv)
        self._resets_lanes = bare or self._mode is AutoresetMode.DISABLED
        self._mask_method: str | None = None
        if isinstance(core, SyncVectorEnv | AsyncVectorEnv):
            names = MASK_METHODS if masks.choice_sizes(core.single_action_space) else ()
            held = (name for name in names if all(core.call("has_wrapper_attr", name)))
            self._mask_method = next(held, None)
        self._changes: list[tuple[str, Any, list[int]]] = []
        self._options = ()  # For each lane, once any has had some.
        self._next_seed: int | list[int] | None = None
        self._ended = np.zeros(env.num_envs, bool)  # Gymnasium will reset these on its next step.
        self._fresh = np.zeros(env.num_envs, bool)  # Gymnasium has just reset these.
        self._upcoming: Columns | None = None  # What the fresh lanes show once we reset them.
        self._reset_keys: list[str] = []  # What the info of an episode's start holds.
        self._states, self._actions = env.single_observation_space, env.single_action_space
        super().__init__(env.num_envs, LaneSpaces({None: self._states}, {None: self._actions}))

    def seed(self, seed: int) -> None:
        # Given one seed, Gymnasium counts up from it, so runs seeded 0 and 1 would share lanes.
        derived = [seeds.derive(seed, seeds.Stream.LANE, lane) for lane in range(self.n)]
        self._next_seed = derived if self._has_envs() else derived[0]
        self._actions.seed(seeds.derive(seed, seeds.Stream.SPACE))

    def reset(self, batch: LaneBatch | None, lanes: np.ndarray) -> LaneBatch:
        ready, waiting = lanes & self._fresh, lanes & ~self._fresh
        # Without shared memory, a worker resets an ended lane on its next step whatever we do.
        stuck = self._ended & resets.stays_flagged(self.env, self._mode)
        if batch is None or self._needs_restart(lanes, stuck):
            return self._batch(self._restart(stuck))
        columns = batch.columns[None]
        if self._upcoming is not None and ready.any():
            columns = _after_reset(columns, self._upcoming, ready)
        now = waiting & ~(stuck if self._resets_lanes else self._ended)
        if self._options:  # Gymnasium's own resets pass none.
            now |= lanes & [options is not None for options in self._options]
        if now.any() and self._can_reset_lanes():
            resets.clear_flags(self.env, stuck & now)
            columns = self._reset_lanes(columns, now, None)
            self._ended, ready = self._ended & ~now, ready | now
        self._fresh = self._fresh & ~lanes
        self.active = np.where(lanes, ready, self.active)
        return self._batch(columns)

    def _batch(self, columns: Columns) -> LaneBatch:
        return LaneBatch({None: columns}, has_tensors=columns.has_tensors())

    def _needs_restart(self, lanes: np.ndarray, stuck: np.ndarray) -> bool:
        """Whether to reset the whole env, which is the only way to pass it a seed."""
        if self._next_seed is not None or not self._has_started:
            return True
        if not lanes.all():
            return False
        if not (self._fresh.any() or stuck.any()):
            return True
        return not ((self._fresh | self._ended).all() or self._can_reset_lanes())

    def _restart(self, stuck: np.ndarray) -> Columns:
        resets.clear_flags(self.env, stuck)
        first, seed = self._options_of(0), self._next_seed
        state, info = resets.reset_all(self.env, seed, first)
        columns, self._reset_keys = self._read(state, info), list(info)
        if columns.legal is not None:
            refuse_action_wrappers(self, [w for stack in self._stacks()[:2] for w in stack[:-1]])
        columns = self._reset_lanes(columns, ~self._lanes_with(first), seed)
        self._next_seed, self._has_started, self.active = None, True, np.ones(self.n, bool)
        self._ended, self._fresh = np.zeros((2, self.n), bool)
        return columns

    def _reset_lanes(self, columns: Columns, lanes: np.ndarray, seed: resets.Seed) -> Columns:
        while lanes.any():
            options = self._options_of(int(lanes.argmax()))
            alike = lanes & self._lanes_with(options)
            new = self._read(*resets.reset_lanes(self.env, alike, seed, options))
            columns, lanes = _after_reset(columns, new, alike), lanes & ~alike
        return columns

    def _options_of(self, lane: int) -> Options:
        return self._options[lane] if self._options else None

    def _lanes_with(self, options: Options) -> np.ndarray:
        if not self._options:
            return np.ones(self.n, bool)
        return np.array([o is options or states.equal(o, options) for o in self._options])

    def _set_options(self, value: object, lanes: list[int]) -> None:
        options = reset_options.checked(value)
        if options is None and not self._options:
            return
        if "reset_mask" in (options or ()):
            raise UsageError("reset_options can't hold a reset_mask; use env.reset(lanes).")
        if resets.is_native_cartpole(self.env) and len(lanes) == self.n:
            resets.set_cartpole_bounds(self.env, options)
        elif not self._can_reset_lanes() or not (len(lanes) == self.n or self._has_envs()):
            raise UsageError(
                f"{self!r} resets its lanes by itself, where these reset_options can't reach. "
                "Build the lanes with rlcore's make_vec, with any wrappers inside its function."
            )
        picked = set(lanes)
        self._options = [
            reset_options.copied(options) if lane in picked else self._options_of(lane)
            for lane in range(self.n)
        ]

    def _has_envs(self) -> bool:
        return isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)

    def _can_reset_lanes(self) -> bool:
        return self._resets_lanes or resets.can_reset_lanes(self.env)

    def require_lane_resets(self) -> None:
        if not self._can_reset_lanes():
            raise UsageError(
                f"{self!r} can't reset one lane in mid-episode while the others go on. Build the "
                "lanes with rlcore's make_vec, with any wrappers inside its function."
            )

    def step(self, batch: LaneBatch, actions: Any) -> LaneBatch:
        if not self._has_started:
            raise UsageError(f"This copy of {self!r} can't act yet; call reset() first.")
        actions = _in_own_dtypes(self._actions, actions)
        state, reward, terminated, truncated, info = self._step(actions)
        terminated = answers.numbers(self, "terminated", terminated, bool)
        truncated = answers.numbers(self, "truncated", truncated, bool)
        ended = to_numpy(terminated | truncated)
        now = self._upcoming = self._read(state, info)
        if self._mode is AutoresetMode.SAME_STEP:
            self._fresh = ended
            if ended.any():
                now = self._final(now, info, ended)
                self._upcoming.info = Infos(first_infos(info), self.n)
        else:
            self._fresh, self._ended = self._ended, ended
        now = now.replace(
            reward=self._as_rewards(reward), terminated=terminated, truncated=truncated
        )
        if not self.active.all():
            outcome = now.reward, terminated, truncated
            now.reward, now.terminated, now.truncated = where(
                self.active, outcome, (0.0, False, False)
            )
        return self._batch(now)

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

    def _as_rewards(self, rewards: object) -> Any:
        if is_tensor(rewards):
            return answers.numbers(self, "reward", rewards, float)
        if (array := np.array(rewards, float)).size != self.n:
            raise UsageTypeError(
                f"{self!r} gave the rewards {rewards!r}. Each lane must pay one number."
            )
        return array.reshape(self.n)

    def _read(self, state: object, info: dict[str, Any]) -> Columns:
        mask = foreign.find_mask(state, info) if masks.choice_sizes(self._actions) else None
        if mask is None and self._mask_method:
            mask = self.env.unwrapped.call(self._mask_method)
        no, infos = np.zeros(self.n, bool), Infos(info, self.n)
        legal = self._as_masks(mask, info.get("_action_mask"))
        state = _as_batch(self._states, state, self.n)
        self.device = next((leaf.device for leaf in trees.leaves(state) if is_tensor(leaf)), None)
        return Columns(state, np.zeros(self.n), no, no, ~no, legal, infos)

    def _as_masks(self, mask: Any, given: np.ndarray | None) -> Any:
        if mask is None:
            return None
        space = self._actions
        if is_tensor(mask) and given is None:
            return answers.legal_by_masks(self, space, mask != 0)
        mask, given = on_host((mask, given))
        anything = np.ones(masks.mask_size(space), bool)
        if masks.is_mixed(space):
            return self._as_legal_sets(mask, given)
        rows = [row if given is None or given[i] else anything for i, row in enumerate(mask)]
        return np.array([masks.as_mask(space, row, "The env's action_mask") for row in rows])

    def _as_legal_sets(self, mask: Any, given: np.ndarray | None) -> np.ndarray:
        space, legal = self._actions, np.empty(self.n, object)
        for lane in range(self.n):
            row = mask[lane] if isinstance(mask, tuple | list) else trees.take(mask, lane)
            legal[lane] = space
            if given is None or given[lane]:
                own = masks.as_mask(space, row, "The env's action_mask")
                legal[lane] = masks.Restricted(space, own)
        return legal

    def _final(self, now: Columns, info: dict[str, Any], ended: np.ndarray) -> Columns:
        """What the lanes that were reset in this very step had last shown."""
        finals, final_info = info["final_obs"], info.get("final_info", {})
        if not any(map(is_tensor, trees.leaves(finals))):  # It has an entry for each ended lane.
            blank = finals[ended.argmax()]
            rows = [on_host(finals[i] if ended[i] else blank) for i in range(self.n)]
            finals = spaces.stack(self._states, rows)
        state = where(ended, finals, now.state)
        legal = now.legal
        if legal is not None:
            last = foreign.find_mask(state, final_info)
            last = self._as_masks(last, final_info.get("_action_mask"))
            legal = legal_where(ended, last, legal)
        shown = final_infos(info, self._reset_keys)
        infos = MixedInfos(ended, Infos(shown, self.n), now.info)
        return now.replace(state=state, legal=legal, info=infos)

    def get_attr(self, name: str, lanes: list[int]) -> list[Any]:
        core = self.env.unwrapped
        if name == reset_options.NAME:
            return [self._options_of(lane) for lane in lanes]
        if isinstance(core, SyncVectorEnv):
            return [GymnasiumEnv(core.envs[lane]).get_attr(name) for lane in lanes]
        if isinstance(core, AsyncVectorEnv):
            values = self._ask_workers(name, "get_wrapper_attr", name)
            return [values[lane] for lane in lanes]
        return attributes.split(getattr(self._owner(name), name), self.n, lanes)

    def set_attr(self, name: str, value: object, lanes: list[int]) -> None:
        core = self.env.unwrapped
        if name == reset_options.NAME:
            self._set_options(value, lanes)
        elif isinstance(core, SyncVectorEnv):
            for lane in lanes:
                GymnasiumEnv(core.envs[lane]).set_attr(name, value)
        elif isinstance(core, AsyncVectorEnv):
            values = self._ask_workers(name, "get_wrapper_attr", name)
            core.set_attr(name, [value if i in lanes else old for i, old in enumerate(values)])
            self._changes.append((name, value, lanes))
        else:
            attributes.assign(self._owner(name), name, value, self.n, lanes)

    def call(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], lanes: list[int]
    ) -> list[Any]:
        core = self.env.unwrapped
        if isinstance(core, SyncVectorEnv):
            if name != "render" and hasattr(AbstractEnv, name):
                raise UsageError(f"Call {name}() on the whole of {self!r}, not on its lanes.")
            return [GymnasiumEnv(core.envs[lane]).call(name, *args, **kwargs) for lane in lanes]
        if isinstance(core, AsyncVectorEnv):
            if len(lanes) < self.n and name != "render":
                raise UsageError(
                    "AsyncVectorEnv calls a method in all lanes or none; use make_vec."
                )
            results = self._ask_workers(name, name, *args, **kwargs)
        else:
            results = getattr(self._owner(name), name)(*args, **kwargs)
        return attributes.split(list(results) if type(results) is tuple else results, self.n, lanes)

    def _ask_workers(self, name: str, method: str, /, *args: object, **kwargs: object) -> Any:
        """Call `method` in all workers, if they have `name`. An error there would end them."""
        if not all(self.env.unwrapped.call("has_wrapper_attr", name)):
            raise NoSuchAttributeError(f"{self!r} has no attribute {name!r}.")
        return self.env.unwrapped.call(method, *args, **kwargs)

    def _owner(self, name: str) -> object:
        """The outermost layer of a native vector env that has an attribute."""
        for layer in self.layers():
            if hasattr(layer, name):
                return layer
        raise NoSuchAttributeError(f"{self!r} has no attribute {name!r}.")

    def will_be_masked(self) -> bool:
        if self._mask_method or not masks.choice_sizes(self._actions):
            return self._mask_method is not None
        if isinstance(core := self.env.unwrapped, AsyncVectorEnv):
            with GymnasiumEnv(core.env_fns[0]()) as env:
                self._hand_options(env, 0)
                return is_masked(env)
        with suppress(TypeError), foreign.copies_will_be_reset(self):
            shown = resets.reset_all(twin_of(self).env, None, self._options_of(0))
            return foreign.find_mask(*shown) is not None
        return False  # It can't be copied, so only its own reset will show a mask.

    def copy_lane(self, lane: int) -> AbstractEnv | None:
        if isinstance(self.env, SyncVectorEnv):
            with foreign.copies_will_be_reset(one := GymnasiumEnv(self.env.envs[lane])):
                return self._hand_options(one.copy(), lane)
        if isinstance(self.env, AsyncVectorEnv):
            env = GymnasiumEnv(self.env.env_fns[lane]())
            for name, value, lanes in self._changes:
                if lane in lanes:
                    env.set_attr(name, value)
            return self._hand_options(env, lane)
        return None  # Its wrappers and physics exist only for all lanes.

    def _hand_options(self, env: GymnasiumEnv, lane: int) -> GymnasiumEnv:
        if (options := self._options_of(lane)) is not None:
            env.set_attr(reset_options.NAME, options)
        return env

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


def _in_own_dtypes(space: AnySpace, actions: Any) -> Any:
    """Gymnasium's spaces don't contain a member of a wider dtype."""
    if isinstance(space, Dict | Tuple):
        return spaces.joined(
            space, [_in_own_dtypes(*part) for part in spaces.parts(space, actions)]
        )
    is_other = type(actions) is np.ndarray and space.shape is not None
    return spaces.cast(space, actions) if is_other and actions.dtype != space.dtype else actions


def _as_batch(space: AnySpace, states: Any, n: int) -> Any:
    """A copy of Gymnasium's batch, which for states of changing size is a tuple by lane."""
    if isinstance(space, Dict | Tuple):
        return spaces.joined(space, [_as_batch(*part, n) for part in spaces.parts(space, states)])
    if is_tensor(states):
        return states.detach().clone()
    return np.fromiter(states, object, n) if space.shape is None else np.array(states)


def _after_reset(old: Columns, new: Columns, lanes: np.ndarray) -> Columns:
    """The columns `old`, in which the marked lanes show the start that they have in `new`."""
    state, legal = where(lanes, new.state, old.state), legal_where(lanes, new.legal, old.legal)
    info = mixed_infos(lanes, new.info, old.info)
    return Columns(state, *old.outcome_without(lanes), new.playing, legal, info)


def _require_batched_api(env: gymnasium.vector.VectorEnv[Any, Any, Any]) -> None:
    if not (hasattr(env, "single_observation_space") and hasattr(env, "single_action_space")):
        name = type(env).__name__
        raise UsageTypeError(
            f"{name} has no single_observation_space or single_action_space, which Gymnasium's "
            "vector envs must have. If it is SuperSuit's, pass the PettingZoo parallel env "
            "itself, or make_vec(lambda: parallel_env(), n) for several games at once: one agent "
            "then plays every seat."
        )
    if (size := getattr(env.unwrapped, "batch_size", env.num_envs)) != env.num_envs:
        if type(env.unwrapped).__name__ == "AtariVectorEnv":
            raise UsageError(
                f"{env!r} steps {size} of its lanes at a time, and a run steps them all. Leave "
                "out its batch_size."
            )
