"""`export`: an agent's greedy policy as one ONNX file."""

from __future__ import annotations

import functools
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium.spaces import Box, Graph, Sequence
from torch import Tensor, nn

from rlcore._base import files, seeds, trees
from rlcore._base.checks import UsageError, UsageTypeError, import_extra, name_of
from rlcore.core.policy import AbstractPolicy
from rlcore.data.signature import as_rows, space_tree, stored_dtype
from rlcore.envs import masks, spaces
from rlcore.learning.export.framed import FramedModule, framing_in, history_size, shown_spaces
from rlcore.learning.export.greedy import ExportError, GreedyModule, memory_size_of, network_of
from rlcore.learning.export.interface import (
    MEMORY,
    NEXT_MEMORY,
    describe,
    give_mask_a_default,
    input_paths,
    keep_within_bounds,
    look_up_members,
    mask_inputs,
    output_paths,
    tidy,
)
from rlcore.learning.export.sets import input_tree, padded
from rlcore.policies import Agent, LearnedPolicy, Spaces
from rlcore.policies.controller import GuardedController
from rlcore.policies.legality import mask_entry, shown_masks
from rlcore.policies.remembering import RememberingPolicy, carrying

if TYPE_CHECKING:
    from onnx import ModelProto

_onnx = functools.partial(torch.onnx.export, opset_version=18)
_PROBES, _STEPS, _MOST_ITEMS = 32, 3, 5
Axes = dict[str, dict[int, str]]
"""For each input, the names of the axes whose lengths the caller chooses."""


def export(
    agent: AbstractPolicy,
    path: files.PathLike,
    *,
    mask: bool | None = None,
    bounds: bool | None = None,
) -> None:
    """Write an ONNX file that does what `agent.predict` does, for a batch of any size.

    The file is tried against `predict` first, and replaces `path` whole or not at all.

    Args:
        agent: An `Agent`, or its policy.
        mask: For discrete actions, True makes the file's `mask` input required, and False drops
            it. By default it is required if `predict` would need one, and otherwise optional.
        bounds: For continuous actions, whether to add the inputs `low` and `high`, the ends of
            the legal Box. By default they are added if `predict` would need that Box.
    """
    target = files.as_path("path", path)
    policy: Any = agent.policy if isinstance(agent, Agent) else agent
    if mask is not None and not isinstance(mask, bool):
        raise UsageTypeError(f"mask must be True, False or None, got {mask!r}.")
    try:
        network = network_of(policy)
    except ExportError as error:
        raise ExportError(f"{name_of(agent)} can't be exported: {error}") from None
    if any(isinstance(leaf, Graph) for leaf in trees.leaves(space_tree(policy.spaces.state))):
        raise ExportError(
            f"{name_of(agent)} can't be exported: it reads a Graph. Deploy it with rlcore.load and "
            "predict."
        )
    mask, bounds = _with_needed_inputs(policy, mask, bounds)
    if mask and not masks.choice_sizes(policy.spaces.action):
        raise UsageError(f"The actions {policy.spaces.action} have no mask; leave mask=True out.")
    if bounds and (policy.spaces.sizes or policy.spaces.parts):
        raise UsageError(f"The actions {policy.spaces.action} take a mask; leave bounds=True out.")
    if bounds and history_size(policy.framing):
        raise UsageError(
            "An agent with a history must remember the action that was applied, so leave "
            "bounds=True out. Clip the action yourself, and write it into next_memory[:, 1:]."
        )
    for module in ("onnx", "onnxruntime"):
        import_extra(module, "export")
    files.require_writable(target)
    with seeds.globals_kept(), _quiet():
        model = _convert(agent, policy, network, mask)
    look_up_members(model, policy.spaces)
    if bounds:
        keep_within_bounds(model)
    describe(model, agent, policy)
    files.write_bytes(target, model.SerializeToString())


def _with_needed_inputs(
    policy: LearnedPolicy, mask: bool | None, bounds: bool | None
) -> tuple[bool | None, bool | None]:
    """The two options, once the file is made to require what it can't act legally without."""
    signature = policy.spaces
    tree = space_tree(signature.state)
    blank = trees.tree_map(lambda leaf: np.zeros((1, *(leaf.shape or ()))), tree)
    # The file reads a mask in the observation only if its parts lie end to end.
    is_unreadable = shown_masks(signature, blank) is not None and not mask_inputs(signature)
    if not (policy.needs_mask or is_unreadable):
        return mask, bounds
    is_discrete = bool(masks.choice_sizes(signature.action))
    if (mask if is_discrete else bounds) is False:
        raise UsageError(
            "This agent was trained where only some actions were legal, so its file must be told "
            f"which. Leave {'mask' if is_discrete else 'bounds'}=False out."
        )
    return (True, bounds) if is_discrete else (mask, True)


def _convert(
    agent: AbstractPolicy, policy: LearnedPolicy, network: nn.Module, mask: bool | None
) -> ModelProto:
    """Convert to ONNX, and check the result against `predict` or the agent's controller."""
    signature, framing = shown_spaces(policy), framing_in(policy)
    memory_size = memory_size_of(network) or history_size(framing)
    observations, legal = _probes(signature, mask is not False or bool(mask_inputs(signature)))
    if getattr(network, "takes_whole_numbers", False):  # A table.
        observations = trees.tree_map(np.round, observations)
    act, feeds, expected = _reference(agent, policy, memory_size > 0), [], []
    for _ in range(_STEPS if memory_size else 1):
        given = trees.tree_map(padded, space_tree(signature.state), observations)
        feed = dict(zip(input_paths(signature), trees.leaves(given), strict=True))
        feed |= {MEMORY: np.zeros((_PROBES, memory_size), np.float32)} if memory_size else {}
        feeds.append(feed if legal is None else feed | {"mask": legal})
        actions = act(
            observations, signature.action if legal is None and policy.needs_mask else legal
        )
        is_listed = isinstance(signature.action, spaces.Choices)
        expected.append(signature.encode(actions) if is_listed else actions)
        if not signature.players:  # A team's memory goes by the seat.
            observations = trees.tree_map(lambda leaf: np.roll(leaf, 1, axis=0), observations)
            legal = None if legal is None else np.roll(legal, 1, axis=0)
    outputs = [*output_paths(signature), *[NEXT_MEMORY] * bool(memory_size)]
    axes = {name: {0: "batch"} for name in feeds[0]}
    for name, leaf in zip(axes, trees.leaves(input_tree(signature.state)), strict=False):
        axes[name] |= {1: f"{name} slots"} if isinstance(leaf, Sequence) else {}
    failure: BaseException | None = None
    for exporter in (_by_tracing, _by_torch_export):
        try:
            example = tuple(torch.tensor(rows[:3]) for rows in feeds[0].values())
            module: nn.Module = GreedyModule(policy, network)
            module = module if framing is None else FramedModule(module, policy, framing)
            model: ModelProto = exporter(module, example, axes, outputs)
            if legal is not None and not mask:
                give_mask_a_default(model, signature, keep_input=mask is None)
            tidy(model, signature)
            _try_out(model, feeds, expected, signature)
        except Exception as error:  # Tracers, converters and runtimes raise all kinds.
            failure = error
        else:
            return model
    while failure is not None and failure.__cause__ is not None:
        failure = failure.__cause__
    reason = str(failure).strip().partition("\n")[0][:300]
    raise ExportError(
        f"{name_of(agent)} can't be exported: its network or explorer does not convert to ONNX "
        f"({reason}). They must use torch operations alone, draw no random numbers, not branch on "
        "a tensor's values (use torch.where), and take any batch size (x.shape[0], not len(x))."
    ) from failure


def _reference(agent: AbstractPolicy, policy: LearnedPolicy, remembers: bool) -> Callable[..., Any]:
    """Return the function whose actions the file must reproduce."""
    if history_size(policy.framing):
        return GuardedController(agent if isinstance(agent, Agent) else policy, policy)
    if isinstance(agent, Agent | LearnedPolicy) and not policy.spaces.players:
        return agent.controller() if remembers else agent.predict  # type: ignore[union-attr]
    # A team's own predict takes observations by player, and calls this one for each player.
    own = carrying(policy) if isinstance(policy, RememberingPolicy) else policy
    return functools.partial(LearnedPolicy.predict, own)


def _by_tracing(
    module: nn.Module, example: tuple[Tensor, ...], axes: Axes, outputs: list[str]
) -> Any:
    """Export by tracing, which takes milliseconds.

    It is deprecated and can't follow all code, so `_by_torch_export` is tried next.
    """
    written: Any = io.BytesIO()
    with warnings.catch_warnings(record=True, action="always") as caught:
        # A constant, such as a normaliser's, is harmless: reading a traced value warns by itself.
        warnings.filterwarnings("ignore", ".* results are registered as constants in the trace")
        _onnx(
            module,
            example,
            written,
            input_names=list(axes),
            output_names=outputs,
            dynamo=False,
            dynamic_axes=axes | {name: {0: "batch"} for name in outputs},
        )
    for warning in caught:
        if warning.category.__name__ == "TracerWarning":  # A value may have become a constant.
            raise RuntimeError(str(warning.message))
    return import_extra("onnx", "export").load_from_string(written.getvalue())


def _by_torch_export(
    module: nn.Module, example: tuple[Tensor, ...], axes: Axes, outputs: list[str]
) -> Any:
    import_extra("onnxscript", "export")
    kinds = torch.export.Dim("batch"), torch.export.Dim.DYNAMIC
    names, shapes = list(axes), (tuple({i: kinds[i] for i in own} for own in axes.values()),)
    program: Any = _onnx(
        module, example, input_names=names, output_names=outputs, dynamo=True, dynamic_shapes=shapes
    )
    return program.model_proto


@contextmanager
def _quiet() -> Iterator[None]:
    before, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    # A failed trace prints its whole graph from C++, past sys.stdout, and has no switch.
    native = vars(torch._C)
    loud = {name: native[name] for name in native.keys() & {"_jit_onnx_log"}}
    native.update(dict.fromkeys(loud, lambda *words: None))
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        native.update(loud)
        logging.disable(before)


def _probes(signature: Spaces, masked: bool) -> tuple[Any, np.ndarray | None]:
    """Observations and masks to trace with and to check on."""
    rng = np.random.default_rng(0)

    def draw_set(space: Sequence) -> Any:
        items = trees.tree_map(draw, space_tree(space.feature_space))
        size = int(rng.integers(_MOST_ITEMS + 1))
        if signature.select_from is not None:
            size = min(size + 1, signature.n_actions)
        flat = np.hstack([leaf.reshape(_PROBES, -1) for leaf in trees.leaves(items)])
        distinct = np.unique(flat, axis=0, return_index=True)[1]  # Equal items would tie.
        items = trees.take(items, rng.permutation(distinct)[:size])
        return items if space.stack else tuple(spaces.unstack(space.feature_space, items))

    def draw(space: spaces.AnySpace) -> np.ndarray:
        if isinstance(space, Sequence):
            return np.fromiter((draw_set(space) for _ in range(_PROBES)), object)
        if isinstance(space, Box) and space.low.dtype.kind == "f":
            low, high = space.low.astype(float), space.high.astype(float)
            # Bounds such as 3e38 stand for none, and would overflow the network.
            low = np.where(low > -1e6, low, np.minimum(high - 1, -3))
            high = np.where(high < 1e6, high, np.maximum(low + 1, 3))
            rows: Any = rng.uniform(low, high, (_PROBES, *low.shape))
        else:
            rows = [spaces.sample(space, rng) for _ in range(_PROBES)]
        return np.array(rows, stored_dtype(space))

    observations = trees.tree_map(draw, space_tree(signature.state))
    if not masked or not masks.choice_sizes(signature.action):
        return observations, None
    parts = masks.split(signature.action, rng.random((_PROBES, masks.mask_size(signature.action))))
    legal, start = np.hstack([p >= p.max(1, keepdims=True) / 2 for p in parts]), 0
    if signature.select_from is not None:  # Each probe needs a legal action that has an item.
        has_item = signature.restrict(as_rows(signature.state, observations, True), None)
        legal[:, 0] |= ~(legal & has_item).any(1)
    for leaf in trees.leaves(mask_entry(signature, observations)) if mask_inputs(signature) else ():
        leaf.flat = legal[:, start : (start := start + leaf[0].size)]
    return observations, legal


def _try_out(
    model: ModelProto, feeds: list[dict[str, np.ndarray]], expected: list[Any], signature: Spaces
) -> None:
    """Run the model on batch sizes that it was not traced with, a step for each feed."""
    runtime = import_extra("onnxruntime", "export")
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    for rows in (1, _PROBES):
        carried: dict[str, np.ndarray] = {}
        wrong = np.zeros(rows, bool)
        for feed, actions in zip(feeds, expected, strict=True):
            given = {v.name: feed[v.name][:rows] for v in model.graph.input}
            outputs = session.run(None, given | carried)
            carried = {MEMORY: outputs[-1]} if MEMORY in given else {}
            parts = signature.parts or [signature], trees.leaves(actions), outputs
            for part, wanted, found in zip(*parts, strict=False):
                wrong |= _differs(part, found, wanted[:rows])
    if wrong.sum() > 1:  # Rounding may break a near tie the other way.
        raise RuntimeError("the converted network gives other actions than predict")


def _differs(signature: Spaces, found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    if found.shape != wanted.shape:
        raise RuntimeError(
            f"it gives actions of shape {found.shape} for {len(wanted)} observations"
        )
    slack: Any = 0.0
    if not signature.sizes:
        slack = 1e-3 * (signature.centre_and_radius[1].reshape(wanted.shape[1:]) + abs(wanted))
    is_near = abs(found.astype(float) - wanted) <= slack
    return np.asarray(~is_near.reshape(len(wanted), -1).all(1))
