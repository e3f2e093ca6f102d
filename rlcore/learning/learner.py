"""The bases of learners."""

from __future__ import annotations

import contextlib
import ctypes
import math
import operator
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rlcore._base import seeds, trees
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._base.trees import Arrays
from rlcore._persist.names import is_ours, stored
from rlcore._persist.state import ForResume, Saved, Seeded
from rlcore._programs import Program, changing
from rlcore.data.batch import Batch
from rlcore.data.following import follow
from rlcore.data.hindsight import ACHIEVED, DESIRED
from rlcore.data.schedules import Rate, check_rate, rate_at
from rlcore.data.signature import Spaces, SpacesLike, image_layout, space_tree
from rlcore.envs.base import AbstractEnv, MissingMethodError
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector.base import device_of
from rlcore.envs.vector.devices import on_host, torch_device
from rlcore.learning import networks, selecting
from rlcore.learning.inputs import InputRules, Inputs, normalized_leaves
from rlcore.learning.layers import (
    Dense,
    Structure,
    awaits_seed,
    held_still,
    keep_provisional,
    seed_weights,
)
from rlcore.learning.mirror import Mirror
from rlcore.learning.model import Model, assign_parameters, untrained_layers
from rlcore.learning.networks import Critics, Ensemble, Network, Target, UsersCritics
from rlcore.learning.on_device import DeviceActor, encoded
from rlcore.learning.products import has_bf16, in_bf16
from rlcore.learning.sets import side_by_side
from rlcore.learning.settings import NeuralSettings
from rlcore.learning.step import (
    GradientStep,
    LazyNumber,
    is_users_layer,
    own_rate,
    reads_are_slow,
    scheduled_rate,
)
from rlcore.policies.settings import HasSettings, Settings, checked_setting, own_settings

T = TypeVar("T")


@stored(
    "model",
    "steps",
    "updates",
    "loss",
    report="_report",
    learning_rate="_learning_rate",
    extra=["awaits seed", "settings"],
    optional=["awaits seed", "settings"],
)
class AbstractLearner(HasSettings, Seeded):
    """What `Agent` and `LearnedPolicy` need from a learner. Most learners extend `Learner`.

    Attributes:
        settings: The agent's settings. Read them where they are used, as they may be assigned.
        model: One `nn.Module` that holds all that is learned.
        steps: The transitions seen so far, which is what schedules go by.
        updates: The calls of `update` so far.
        loss: The last loss; None before the first update.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ("spaces", "settings")
    steps: int = changing()
    updates: int = changing()
    loss = LazyNumber()
    _report: dict[str, Any] = changing()
    _learning_rate: Rate | None = changing()

    def __init__(self, env: SpacesLike, settings: Settings) -> None:
        early = list(vars(self))
        vars(self).pop("settings", None)
        self.spaces = Spaces.of(env)
        self.model = Model()
        self.steps = self.updates = 0
        self.loss = None
        self._report = {}
        self._learning_rate = None
        self.settings = own_settings(settings) if isinstance(settings, Settings) else settings
        self._claim_setting_names(early)

    def update(self, batch: Batch) -> Any:
        """Learn from a batch.

        Return the loss, or a dict with "loss" and other numbers to log. Under "errors" it may
        hold each row's error, for prioritised replay.
        """
        raise MissingMethodError(f"{type(self).__name__} must define `def update(self, batch)`.")

    def outputs(self, observations: Any) -> np.ndarray:
        """What the explorer picks actions from, for a batch of raw observations."""
        raise NotImplementedError

    def estimate_action_values(self, observations: Arrays) -> np.ndarray:
        """Each discrete action's Q value, (rows, n), for `agent.action_values`."""
        raise MissingMethodError(
            f"{name_of(self)} learns no value for each discrete action. DQN, QLearning, SARSA and "
            "CQL do; a learner of your own defines estimate_action_values(observations)."
        )

    def estimate_values(self, observations: Arrays, legal: Any = None) -> np.ndarray:
        """Each state's value, (rows,), for `agent.value`. By default, its best legal action's.

        An override takes `legal` only if its values depend on it. It is None, a mask for each row,
        or the lowest and the highest continuous actions, scaled as `batch.actions` are.
        """
        try:
            values = self.estimate_action_values(observations)
            return np.asarray(np.where(True if legal is None else legal, values, -np.inf).max(1))
        except MissingMethodError:
            raise MissingMethodError(
                f"{name_of(self)} learns no value of a state. A learner of your own defines "
                "estimate_values(observations)."
            ) from None

    def observe(self, batch: Batch) -> None:
        """Called with each step's transitions, before any update. Extend it to act every step."""
        self.steps += len(batch)

    def note(self, env: AbstractEnv, earlier: Any) -> Any:
        """Read more from the env, for `batch.notes`: a dict of arrays with a row for each lane.

        It is called before an action with None; and, unless it returned None, after it with that.
        """
        return None

    def prepare(self, batch: Batch) -> Batch:
        """Turn a batch from a trajectory into what `update` takes."""
        return batch

    def learn(self, batch: Batch) -> Any:
        """Update on a batch from a trajectory, and return each row's error if there is one."""
        return self._record_update(self.update(self.prepare(batch)))

    def _record_update(self, result: Any) -> Any:
        report = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if report.get("loss") is None:
            raise UsageTypeError(
                f'{type(self).__name__}.update must return the loss, or a dict with "loss" in it.'
            )
        errors = report.pop("errors", None)
        report = {k: v.detach() if getattr(v, "requires_grad", 0) else v for k, v in report.items()}
        loss, self._report = report.pop("loss"), report
        self.loss = loss if isinstance(loss, Tensor) and not loss.is_cpu else float(loss)
        self.updates += 1
        return errors

    @property
    def metrics(self) -> dict[str, float]:
        """What the last update reported besides its loss. A tensor is reported by its mean."""
        report = self._report.items()
        return {k: float(v.float().mean() if isinstance(v, Tensor) else v) for k, v in report}

    @property
    def learning_rate(self) -> float:
        """The current step size. Set it to a number or a schedule at any time."""
        rate = self.settings.learning_rate if self._learning_rate is None else self._learning_rate
        return self.current(rate) if callable(rate) else self._in_use(self.current(rate))

    @learning_rate.setter
    def learning_rate(self, rate: Rate) -> None:
        self._learning_rate = check_rate("learning_rate", rate)

    def _in_use(self, rate: float) -> float:
        """A constant learning rate, as the optimiser has it now."""
        return rate

    def current(self, rate: Rate) -> float:
        """The value that a number or schedule has now."""
        return rate_at(rate, self.steps if callable(rate) else 0)  # So a loss may be recorded.

    def seed(self, seed: int) -> None:
        super().seed(seed)
        seed_weights(self.model, seeds.derive(seed, seeds.Stream.WEIGHTS))

    def _learner_now(self) -> Any:
        return self

    def _assign_settings(self, changes: Mapping[str, Any]) -> None:
        # `settings.learning_rate` keeps the first value, so that a hook can scale from it.
        others = {name: value for name, value in changes.items() if name != "learning_rate"}
        rate = self._learning_rate
        if "learning_rate" in changes:
            rate = checked_setting(type(self.settings), "learning_rate", changes["learning_rate"])
        if others:
            self.settings._assign_settings(others)
        self._learning_rate = rate

    def _state_to_save(self) -> dict[str, Any]:
        # The settings come first, so that they are restored before the parts that follow them.
        state: dict[str, Any] = {"settings": self.settings} if self._settings_now() else {}
        if awaits_seed(self.model):  # A resumed run must seed it when the first run would have.
            state["awaits seed"] = ForResume(True)
        return state | super()._state_to_save() | {"loss": self.loss}

    def _load_state(self, saved: Saved) -> None:
        saved.take("settings", self.settings)
        awaits, self.loss = saved.take("awaits seed", False), None
        super()._load_state(saved)
        if awaits:
            keep_provisional(self.model)


def replace_rate(learner: AbstractLearner, rate: Rate) -> None:
    """Set the learning rate, without warning of a schedule that is over."""
    learner._learning_rate = check_rate("learning_rate", rate)


@stored(extra=["input rules"], optional=["input rules"])
class Learner(AbstractLearner):
    """A learner with networks. Put them in `self.model`, and define `update(batch)`.

    `self.model.actor` is the one that acts: the explorer picks from its outputs. Every module in
    the model is saved, and trained while it needs gradients; see `gradient_step`.

    Args:
        env: An env, or its `Spaces`.
        raw: Fields of a Dict observation that are never normalised.
    """

    settings: NeuralSettings
    _unsaved: ClassVar[tuple[str, ...]] = (
        "_torch_device",
        "_on_cpu",
        "_feature_width",
        "_steps_made",
        "_structure",
        "_unowned",
        "_has_users_code",
        "_in_bf16",
        "_mirror",
        "_acting",
    )
    _unwatched = ("_mirror",)
    _steps_made: tuple[GradientStep, ...] = ()
    _structure: Structure | None = None
    _feature_width = 0
    _mirror: Mirror | None = None
    device: Any = property(
        operator.attrgetter("_torch_device"), doc="The `torch.device` of the model."
    )

    def __init__(
        self, env: SpacesLike, settings: NeuralSettings | None = None, raw: Collection[str] = ()
    ) -> None:
        super().__init__(env, settings or NeuralSettings())
        self._torch_device = torch_device(self.settings.device)
        self._on_cpu = self.device.type == "cpu"
        if self.device.type == "cuda":
            self._mirror = Mirror(self.device)
        self.model, self._acting = Model(self.device), Program()
        s, state = self.settings, self.spaces.state
        self.spaces = selecting.with_selection(self.spaces, s)
        has_users_networks = s.network is not None or getattr(s, "critic", None) is not None
        rules = InputRules(keeps_shapes=has_users_networks)
        packs = not has_users_networks and is_ours(type(self))
        normalized = normalized_leaves(self.spaces, s.normalize_observations, raw)
        self.model.inputs = Inputs(state, normalized, s.images, rules, packs)
        if s.images is True and not any(
            image_layout(x, True) for x in trees.leaves(space_tree(state))
        ):
            raise UsageError(
                f"images=True needs a grid of two to four axes, and {state} has none. Leave it out."
            )
        if s.compile and self.spaces.has_sets:
            warnings.warn(
                "compile=True does not cover sets and graphs, so going on without.", stacklevel=2
            )
        self._in_bf16 = s.precision == "bf16" and has_bf16(self.device)
        if s.precision == "bf16" and not self._in_bf16:
            warnings.warn(
                'precision="bf16" needs a processor that multiplies in bfloat16, and this one does '
                "not, so going on without.",
                stacklevel=2,
            )

    def network(
        self, outputs: int, gain: float | None = None, space: AnySpace | None = None
    ) -> Network:
        """A network from observations to `outputs` numbers, built as the settings say.

        The first one, the actor, is built on the user's `network` itself, and later ones on copies.

        Args:
            gain: Makes the weights orthogonal, with this gain in the last layer.
            space: The part of the observation that it reads, if not all.
        """
        if (key := self.spaces.select_from) is not None and not hasattr(self.model, "actor"):
            return Network(selecting.OnePerAction(key, self._item_scores(key, gain), outputs))
        features, width, is_users = self._features(outputs, gain, space)
        if is_users and width == outputs and not hasattr(self.model, "actor"):
            return Network(features)
        s = self.settings
        hidden = () if is_users else s.hidden
        return Network(
            features, networks.mlp(width, hidden, outputs, s.activation, gain, None, s.layer_norm)
        )

    def _item_scores(self, key: str, gain: float | None) -> nn.Module:
        """The user's network, if it gives something for each item, or layers on the features."""
        s, inputs, n = self.settings, self.model.inputs, self.spaces.n_actions
        if s.network is not None and (width := selecting.outputs_per_item(s.network, inputs, key)):
            return s.network if width == 1 else Network(s.network, Dense(width, 1, gain))
        features, width, is_users = self._features(n, gain, None)
        if is_users and width == n:
            return features
        own = side_by_side(inputs.example()[key].values).shape[1]
        layers = networks.mlp(2 * own + width, s.hidden, 1, s.activation, gain, None, s.layer_norm)
        return selecting.ItemScores(key, features, Dense(width, own, gain and 1.0), layers)

    def critics(
        self, members: int = 2, outputs: int = 1, body: Callable[[int], nn.Module] | None = None
    ) -> Critics | UsersCritics:
        """Q functions of an observation and a continuous action. Build the actor first.

        They give (members, rows), or (members, rows, outputs) if each has several outputs. If the
        settings have a `critic`, that makes them.

        Args:
            body: Makes one member's layers, given the width of the features and the action.
        """
        s, n_actions = self.settings, self.spaces.n_actions
        if getattr(s, "critic", None) is not None:
            return UsersCritics(self._users_critics(members, outputs, torch.zeros(2, n_actions)))
        features, width, _ = self._features(1, None, None)
        if getattr(s, "share_features", False):
            features = self._lend_features()
        width += n_actions
        if body is not None:
            return Critics(features, Ensemble(body(width) for _ in range(members)))
        layers = networks.mlp(width, s.hidden, outputs, members=members, layer_norm=s.layer_norm)
        return Critics(features, layers)

    def _users_critics(self, members: int, outputs: int, *actions: Tensor) -> list[nn.Module]:
        """Call the `critic` setting once for each member, and try what it makes."""
        s: Any = self.settings
        for name in ("share_features", "memory"):
            if getattr(s, name, None):
                raise UsageError(f"{name} can't reach into a critic of your own. Leave one out.")
        made = [] if isinstance(s.critic, nn.Module) else [s.critic() for _ in range(members)]
        if len({id(critic) for critic in made if isinstance(critic, nn.Module)}) < members:
            raise UsageTypeError(
                "critic must be a function that makes a new nn.Module at each call, such as "
                "critic=lambda: MyCritic(8)."
            )
        observations = self.model.inputs.example()
        for critic in made:
            width = networks.output_width(critic, observations, *actions, name="critic")
            if width != outputs:
                raise UsageError(f"The critic must give (rows, {outputs}), not (rows, {width}).")
        return made

    def _lend_features(self) -> nn.Module:
        """Share the actor's encoder with the critics, which alone train it (Yarats et al. 2019)."""
        actor, users = self.model.actor, self.settings.network
        if users is not None and self._feature_width:
            shared = len(Network(users))
        elif users is not None or not (shared := networks.encoder_layers(actor)):
            raise UsageError(
                "share_features has nothing to share: these critics read an action, so only a CNN "
                "or a network= that gives features can be. Leave it out."
            )
        features: Network = actor[:shared]
        self.model.actor = Network(networks.Borrowed(features), actor[shared:])
        return features

    def _features(
        self, outputs: int, gain: float | None, space: AnySpace | None
    ) -> tuple[nn.Module, int, bool]:
        space, users = self.spaces.state if space is None else space, self.settings.network
        if users is not None and not hasattr(self.model, "actor"):
            if self.settings.layer_norm and not type(self.settings).layer_norm:
                warnings.warn(
                    "layer_norm does not reach into your network. Put nn.LayerNorm in it.",
                    stacklevel=2,
                )
            width = networks.output_width(users, self.model.inputs.example(space))
            # A critic can't be built on a whole actor, or on one that reads something else.
            self._feature_width = width if width != outputs and space is self.spaces.state else 0
            return users, width, True
        if users is not None and self._feature_width:
            return networks.copy_of(users), self._feature_width, True
        own_gain = None if gain is None else 2**0.5
        s = self.settings
        return *networks.encoder(space, own_gain, s.images, s.layer_norm), False

    def gradient_step(
        self, *modules: nn.Module, eps: float = 1e-8, beta1: float = 0.9
    ) -> GradientStep:
        """A `GradientStep` over `modules`, clipped and compiled as the settings say.

        It goes on to train whatever replaces them in `self.model`. If it is this learner's only
        optimiser, it also trains every other module there that needs gradients.
        """
        s = self.settings
        step = GradientStep(
            *modules,
            max_grad_norm=s.max_grad_norm,
            eps=eps,
            compile=s.compile,
            optimizer=s.optimizer,
            beta1=beta1,
            records=not (getattr(s, "memory", None) or self.spaces.has_sets),
        )
        follow(step, s)
        step.anchor(self.model)
        self._steps_made += (step,)
        self._structure = None
        return step

    def _assign_parameters(self) -> None:
        """Bring the optimisers and the targets up to date, if the model's layers have changed."""
        if self._structure is not None and self._structure.is_current():
            return
        model, optimizers = self.model.to(self.device), self._held(torch.optim.Optimizer)
        self._unowned = assign_parameters(model, Learner._gradient_steps(self), optimizers)
        self._has_users_code = not is_ours(type(self)) or any(map(is_users_layer, model.modules()))
        self._structure = Structure([model])

    def _check_before_run(self) -> None:
        """Refuse a parameter that needs gradients, and that no optimiser trains."""
        self._require_owners()
        for problem in self._misplaced_layers():
            raise UsageError(problem)

    def _misplaced_layers(self) -> Iterator[str]:
        """A message for each attribute with layers that belong in the model."""
        for place in untrained_layers(self, self.model, self):
            yield (
                f"The layers in {place} are never trained. Put them in self.model, as in "
                f"self.model.{place.rpartition('.')[2]} = ..., or give them an optimiser. If they "
                "are meant not to learn, freeze them with requires_grad_(False)."
            )

    def _require_owners(self) -> None:
        """Refuse to learn while a parameter that needs gradients has no optimiser."""
        self._assign_parameters()
        for name, parameter in self._unowned.items():
            if parameter.requires_grad:
                self._structure = None  # Look again next time, as it may have been given one.
                raise UsageError(
                    f"model.{name} needs gradients, and {name_of(self)} has several optimisers, so "
                    "it is unclear which should train it. Put it inside the network that it learns "
                    "with, such as model.actor; or pass it to gradient_step; or freeze it with "
                    "requires_grad_(False)."
                )

    def _held(self, kind: type[T]) -> list[T]:
        """The objects of this kind in the learner's attributes, and in its lists and dicts."""
        groups = (x if isinstance(x, list) else [x] for x in trees.leaves(vars(self)))
        return [x for group in groups for x in group if isinstance(x, kind)]

    def _in_use(self, rate: float) -> float:
        if (scheduled := scheduled_rate(self._steps_made, rate)) != rate:
            replace_rate(self, scheduled)
        return scheduled

    def _require_finite(self) -> None:
        for step in self._gradient_steps():
            step.require_finite()

    def _gradient_steps(self) -> list[GradientStep]:
        return list(dict.fromkeys([*self._steps_made, *self._held(GradientStep)]))

    def _gradient_norm(self) -> float | None:
        norms = [step.norm for step in self._gradient_steps() if step.norm is not None]
        return math.hypot(*norms) if norms else None

    def _device_actor_for(self, env: Any, keeps_tensors: bool) -> DeviceActor | None:
        """What acts in tensors, if that spares copies and no override needs arrays.

        It does for an env on this device, and for images that a rollout can keep on the GPU.
        """
        names = "outputs", "note", "observe", "learn", "prepare", "tensor"
        is_stock = all(is_ours(getattr(self, name)) for name in names)
        state = self.spaces.state
        has_images = keeps_tensors and state.dtype == np.uint8 and image_layout(state)
        pays = device_of(env) == self.device or (has_images and reads_are_slow(self.device))
        if not pays or getattr(self.settings, "postprocess", None):
            return None
        return DeviceActor(self) if is_stock and DeviceActor.suits(self.spaces, env) else None

    def _replay_mirror(self) -> Mirror | None:
        """The copy of replay on the GPU; None if an override gets the batches and needs arrays."""
        names = "learn", "prepare", "tensor"
        methods = (getattr(getattr(self, name), "__func__", None) for name in names)
        return self._mirror if set(methods) == {vars(Learner)[name] for name in names} else None

    def _assign_settings(self, changes: Mapping[str, Any]) -> None:
        if isinstance(changes.get("device"), torch.device) and changes["device"] == self.device:
            changes = {name: value for name, value in changes.items() if name != "device"}
        super()._assign_settings(changes)

    def _state_to_save(self) -> dict[str, Any]:
        self._assign_parameters()
        state = super()._state_to_save()
        if isinstance(self.model.inputs, Inputs):
            state["input rules"] = self.model.inputs.rules._asdict()
        return state

    def _load_state(self, saved: Saved) -> None:
        inputs, rules = self.model.inputs, saved.take("input rules")
        if rules and isinstance(inputs, Inputs) and InputRules(**rules) != inputs.rules:
            inputs.use_rules(InputRules(**rules))
        self._assign_parameters()
        super()._load_state(saved)
        for step in self._steps_made:
            follow(step, self.settings)

    def noise(self, *shape: int) -> Tensor:
        """Standard normal noise from the learner's own generator."""
        return self.tensor(self.rng.standard_normal(shape, np.float32))

    def permutation(self, size: int) -> Tensor:
        """The numbers below `size` in a random order, on the learner's device."""
        if self.device.type != "cuda":
            return self.tensor(self.rng.permutation(size))
        generator = torch.Generator(self.device).manual_seed(int(self.rng.integers(2**63)))
        return torch.randperm(size, generator=generator, device=self.device)

    def tensor(self, array: np.ndarray | Tensor) -> Tensor:
        """An array on the learner's device, with floats as float32."""
        if isinstance(array, Tensor):
            return array.float() if array.is_floating_point() else array
        if array.dtype.hasobject:  # Sets or graphs, of which `model.inputs` makes tensors.
            return array  # type: ignore[return-value]
        is_float = array.dtype.kind == "f"
        if self._on_cpu:
            return torch.from_numpy(_aligned(array) if is_float else array)
        # The array is copied before this returns, and the GPU's earlier work is not waited for.
        host = torch.from_numpy(np.asarray(array, np.float32) if is_float else array)
        return host.to(self.device, non_blocking=self.device.type == "cuda")

    def observe(self, batch: Batch) -> None:
        self.__dict__["steps"] += len(batch.rewards)  # This skips `__setattr__` at every step.
        held: Any = self.model._modules  # Going through `__getattr__` would cost 2% of a run.
        if held["inputs"].normalizes:
            self._update_statistics(on_host(batch.observations))

    def _update_statistics(self, observations: Any) -> None:
        self.model.inputs.observe(observations)
        if getattr(self.settings, "hindsight", 0):  # It makes goals of what was achieved.
            self.model.inputs.observe(observations | {DESIRED: observations[ACHIEVED]})

    def learn(self, batch: Batch) -> Any:
        return self._learn_with(super().learn, batch)

    def _learn_with(self, learn: Callable[[Batch], Any], batch: Batch) -> Any:
        self._require_owners()
        token = in_bf16.set(self._in_bf16)
        try:
            if not self._has_users_code:
                return learn(batch)
            with torch_seeded(int(self.rng.integers(2**63)), self.device):  # For dropout.
                return learn(batch)
        finally:
            in_bf16.reset(token)

    def prepare(self, batch: Batch) -> Batch:
        raw = Batch(**vars(batch))
        is_on_device = isinstance(batch.actions, Tensor)
        raw.actions = (encoded if is_on_device else Spaces.encode)(self.spaces, batch.actions)
        if batch.next_actions is not None:
            raw.next_actions = self.spaces.encode(batch.next_actions)
        if batch.discounts is None:
            raw.discounts = np.where(batch.terminated, 0.0, self.settings.gamma)
        if self.spaces.select_from is not None:  # These masks are not stored, to save memory.
            raw.masks = self.spaces.restrict(batch.observations, batch.masks)
            raw.next_masks = self.spaces.restrict(batch.next_observations, batch.next_masks)
        inputs = self.model.inputs
        # NumPy saves 3% of a small update.
        if in_numpy := self._on_cpu and inputs.in_numpy and not is_on_device:
            raw.observations = inputs.infer(raw.observations)
            raw.next_observations = inputs.infer(raw.next_observations)
        ready = raw.map(self.tensor)
        if not in_numpy:
            ready.observations = inputs.forward(ready.observations)
            ready.next_observations = inputs.forward(ready.next_observations)
        return ready

    def outputs(self, observations: Any) -> np.ndarray:
        held: Any = self.model._modules
        inputs, actor = held["inputs"], held.get("actor")
        actor = self.model.actor if actor is None else actor
        if self._on_cpu and inputs.in_numpy and type(actor) is Network:
            if (outputs := actor.infer(inputs.infer(observations))) is not None:
                return outputs
        if hasattr(actor, "memory_size"):
            raise UsageError(
                "This learner has a memory, so its outputs depend on the episode so far. Act "
                "through its agent, or through agent.controller()."
            )
        with torch.no_grad():
            x = inputs(trees.tree_map(self.tensor, observations))
        return np.asarray(self._acting(_outputs_of, actor, x).cpu().numpy())

    def estimate_action_values(self, observations: Arrays) -> np.ndarray:
        """By default, the outputs of an actor for Discrete actions that has a `model.target`."""
        target, actor = (getattr(self.model, name, None) for name in ("target", "actor"))
        is_q = isinstance(target, Target) and target.source is actor
        if is_q and len(self.spaces.sizes) == 1:
            return self.outputs(observations)
        return super().estimate_action_values(observations)


def _outputs_of(actor: nn.Module, x: object) -> Tensor:
    with held_still(actor):
        return actor(x).detach()  # type: ignore[no-any-return]


def adopt_own_rate(learner: object) -> None:
    """Use the learning rate that the user's function gave its optimiser."""
    if isinstance(learner, Learner):
        learner._assign_parameters()
        rates = [own_rate(step) for step in learner._gradient_steps()]
        if rates and rates[0] is not None:
            replace_rate(learner, rates[0])


def estimate(
    learner: Learner, observations: Arrays, function: Callable[[Any], Tensor]
) -> np.ndarray:
    """`function` of a batch of raw observations as networks read it, with nothing learned."""
    with held_still(learner.model):
        result = function(learner.model.inputs(trees.tree_map(learner.tensor, observations)))
    return np.asarray(result.cpu().numpy())


@contextlib.contextmanager
def torch_seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generators for the block, and then put them back as they were."""
    device = device or torch.device("cpu")
    others = [] if device.type in ("cpu", "meta") else [device]
    with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
        torch.default_generator.manual_seed(seed)
        if others:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def _aligned(array: np.ndarray) -> np.ndarray:
    """A float32 copy that starts where torch's own memory would, as rounding can depend on it."""
    spare = np.empty(4 * array.size + 64, np.uint8)  # Asking torch for it takes twice as long.
    start = -ctypes.addressof(ctypes.c_char.from_buffer(spare.data)) % 64
    aligned: np.ndarray = np.ndarray(array.shape, np.float32, spare, start)
    aligned[...] = array
    return aligned
