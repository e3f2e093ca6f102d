"""Observations of changing size: `Sequence` and `Graph`, and `select_from`."""

import copy
import tracemalloc

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence, Text, Tuple
from torch import nn

from rlcore import Agent, StopAfterNSteps, check_agent, evaluate, load, run
from rlcore._base import trees
from rlcore.algorithms import DQN, MAPPO, PPO, PQN
from rlcore.envs import ArrayEnv, SchedulingEnv, check_env, make_vec, to_gymnasium
from rlcore.envs.spaces import placeholder
from rlcore.hooks import Checkpoint
from rlcore.pipes import AgentBase, AgentHead, ArgMaxer, PipelinePolicy, SimpleModelRunner
from rlcore.policies import Batch, ReplayBuffer, Spaces
from tests.algorithms.entries import Solo, same_state, weights
from tests.hooks.resuming import Crash, Trap
from tests.learning.onnx_check import assert_export_matches
from tests.probes import Anything

POINT = Box(-9, 9, (2,))
POINTS = Sequence(POINT, stack=True)
RECORD = Dict(at=POINT, kind=Discrete(3, start=4))
SETS = {
    "stacked": POINTS,
    "unstacked": Sequence(POINT),
    "numbers": Sequence(Box(0, 1, (), np.float64)),
    "codes": Sequence(Discrete(3, start=4), stack=True),
    "records": Sequence(RECORD),
    "stacked records": Sequence(RECORD, stack=True),
    "pairs": Sequence(Tuple([Discrete(2), Discrete(3)])),
    "in a dict": Dict(a=POINTS, b=Sequence(Discrete(2)), c=Box(0, 1, (3,))),
}
GRAPHS = {
    "graph": Graph(POINT, Discrete(2)),
    "no edges": Dict(map=Graph(Discrete(3), None), at=POINT),
}
QUICK = {
    PPO: {"hidden": (8,), "n_steps": 8, "batch_size": 8, "n_epochs": 1},
    DQN: {"hidden": (8,), "learning_starts": 8, "batch_size": 8, "buffer_size": 20},
}
both = pytest.mark.parametrize("algorithm", QUICK)


def quick(algorithm, env, seed=0, **settings):
    return algorithm(env, seed=seed, **QUICK[algorithm] | settings)


def trained(algorithm, env, steps=32, **settings):
    agent = quick(algorithm, env, **settings)
    run(agent, env, StopAfterNSteps(steps), seed=0)
    assert np.isfinite(agent.policy.learner.loss)
    return agent


def points(n, seed=0):
    return np.random.default_rng(seed).uniform(0, 1, (n, 2)).astype(np.float32)


class Changing(Anything):
    """Its sets have 0 to 3 items, and its graphs 1 to 4 nodes."""

    def act(self, action):
        super().act(action)
        self.now = self.drawn(self.states)

    def drawn(self, space):
        if isinstance(space, Dict):
            return {key: self.drawn(part) for key, part in space.items()}
        size = int(self.rng.integers(4))
        if isinstance(space, Graph):
            return space.sample(
                num_nodes=size + 1, num_edges=None if not space.edge_space else size
            )
        if not isinstance(space, Sequence):
            return space.sample()
        items = space.sample((3, None))  # Gymnasium can't draw an empty set that is stacked.
        return trees.take(items, slice(size)) if space.stack else items[:size]


def changing(space):
    return Changing(copy.deepcopy(space), Discrete(3))


class Spy(nn.Module):
    """Keeps what it is given."""

    def __init__(self):
        super().__init__()
        self.bias, self.seen = nn.Parameter(torch.zeros(3)), []

    def forward(self, x):
        self.seen[:] = [tuple(x)]
        return self.bias.expand(len(x), 3)


class Pointer(nn.Module):
    """Gives `width` numbers for each job, having compared it with the mean job."""

    def __init__(self, width=1):
        super().__init__()
        self.layer = nn.Linear(2, width)

    def forward(self, x):
        items, present = x["jobs"]
        mean = items.sum(1, keepdim=True) / present.sum(1).clamp(min=1)[:, None, None]
        outputs = self.layer(items - mean).tanh()
        return outputs[:, :, 0] if self.layer.out_features == 1 else outputs


class Pooled(Pointer):
    def forward(self, x):
        return (super().forward(x) * x["jobs"][1][..., None]).sum(1)


@both
@pytest.mark.parametrize("kind", SETS | GRAPHS)
def test_each_kind_is_checked_learned_from_saved_and_resumed(algorithm, kind, tmp_path):
    space = (SETS | GRAPHS)[kind]

    def finish(folder, trap):
        env = make_vec(lambda: changing(space), 2)
        agent = quick(algorithm, env, normalize_observations=True)
        run(agent, env, StopAfterNSteps(48), [Checkpoint(tmp_path / folder, 26), trap], seed=0)
        return agent, env

    check_env(changing(space), 20)
    with pytest.raises(Crash):
        finish("crashed", Trap(30))
    (resumed, _), (whole, env) = finish("crashed", Trap()), finish("whole", Trap())
    assert whole.policy.learner.updates and same_state(weights(resumed), weights(whole))
    whole.save(tmp_path / "agent")
    loaded, each = load(tmp_path / "agent"), [lane.state() for lane in env]
    assert loaded.value(env.state()) == pytest.approx([whole.value(x) for x in each], abs=1e-5)
    assert evaluate(loaded, changing(space), 1).lengths == [5]


@pytest.mark.parametrize("kind", SETS)
def test_an_onnx_file_takes_each_kind_of_set(kind):
    env = make_vec(lambda: changing(SETS[kind]), 50)
    agent = trained(DQN, env, 50, normalize_observations=True)
    assert_export_matches(agent, env.state())


def test_a_graph_is_refused_by_export(tmp_path):
    with pytest.raises(ValueError, match="it reads a Graph"):
        quick(PPO, changing(GRAPHS["graph"])).export(tmp_path / "agent.onnx")


@pytest.mark.parametrize("lanes", ["workers", "next step", "same step"])
def test_other_kinds_of_lanes_carry_them(lanes):
    def one():
        return changing(Dict(a=POINTS, b=SETS["records"], c=GRAPHS["graph"]))

    if lanes == "workers":
        with make_vec(one, 2, processes=1) as env:
            assert same_state(weights(trained(PPO, env)), weights(trained(PPO, make_vec(one, 2))))
    else:
        mode = "SameStep" if lanes == "same step" else "NextStep"
        env = gymnasium.vector.SyncVectorEnv([lambda: to_gymnasium(one())] * 2, autoreset_mode=mode)
        trained(PPO, env, 48)


def test_an_array_env_gives_a_list_of_sets():
    class Queues(ArrayEnv):
        n = 3

        def reset(self, lanes):
            self.sizes = np.where(lanes, 3, getattr(self, "sizes", 0))

        def act(self, action):
            self.sizes = self.sizes - (action > 0)

        def state(self):
            return [points(size) for size in self.sizes]

        def reward(self):
            return -1.0

        def is_terminated(self):
            return self.sizes == 0

        def state_space(self):
            return POINTS

        def action_space(self):
            return Discrete(2)

    check_env(Queues(), 20)
    trained(DQN, Queues())


def test_the_default_encoder_ignores_order_and_other_rows_but_not_size():
    agent, items = quick(DQN, Spaces(POINTS, Discrete(3))), points(5)
    alone = agent.action_values(items)
    together = agent.action_values([items[::-1], points(40), [], np.vstack([items, items])])
    assert together[0] == pytest.approx(alone, abs=1e-6)
    assert together[2] == pytest.approx(agent.action_values([]), abs=1e-6)
    assert abs(together[3] - alone).max() > 1e-4


def test_the_default_encoder_of_graphs_reads_the_links_but_not_the_numbering():
    agent, nodes = quick(DQN, Spaces(Graph(POINT, None), Discrete(3))), points(3)
    links = np.array([[0, 1], [0, 2]])
    graphs = [(nodes, links), (nodes[::-1], 2 - links), (nodes, links[:, ::-1])]
    values = agent.action_values([GraphInstance(x, None, own) for x, own in graphs])
    assert values[0] == pytest.approx(values[1], abs=1e-6)
    assert abs(values[0] - values[2]).max() > 1e-5


def test_a_network_gets_items_and_present_and_padding_is_never_normalised():
    agent = quick(
        DQN, Spaces(POINTS, Discrete(3)), network=(spy := Spy()), normalize_observations=True
    )
    sets = [points(3) + 5, points(0), points(1, 1) + 5]
    agent.policy.learner.model.inputs.observe(np.fromiter(sets, object))
    agent.predict(sets)
    ((items, present),), every = spy.seen, np.vstack(sets)
    assert present.tolist() == [[True] * 3, [False] * 3, [True, False, False]]
    assert items[present].numpy() == pytest.approx((every - every.mean(0)) / every.std(0), abs=1e-4)
    assert not items[~present].any()


def test_a_network_gets_graphs_joined_also_after_rows_are_picked():
    agent = quick(DQN, Spaces(GRAPHS["graph"], Discrete(3)), network=(spy := Spy()))
    first = GraphInstance(points(2), np.array([1]), np.array([[1, 0]]))
    last = GraphInstance(points(3, 1), np.array([0, 1]), np.array([[0, 2], [2, 1]]))
    graphs = [first, GraphInstance(points(1, 2), None, None), last]
    agent.predict(graphs)
    ((nodes, edges, links, graph),) = spy.seen
    assert np.array_equal(nodes, np.vstack([each.nodes for each in graphs]))
    assert (edges.argmax(1).tolist(), graph.tolist()) == ([1, 0, 1], [0, 0, 1, 2, 2, 2])
    assert links.tolist() == [[1, 0], [3, 5], [5, 4]]
    batch = agent.policy.learner.model.inputs(np.fromiter(map(tuple, [first, last]), object))
    picked = torch.cat([batch[torch.tensor([1])], batch[:1]])
    assert picked.edge_links.tolist() == [[0, 2], [2, 1], [4, 3]]
    assert np.array_equal(picked["nodes"], np.vstack([last.nodes, first.nodes]))


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (POINTS, np.zeros((3, 5)), "does not fit"),
        (POINTS, np.zeros(2), "does not fit"),
        (POINTS, [[0, np.nan]], "NaN"),
        (SETS["codes"], [4, 7], "does not fit"),
        (SETS["stacked records"], {"at": points(2), "kind": [4]}, "does not fit"),
        (GRAPHS["graph"], GraphInstance(points(2), [0], [[0, 2]]), "does not fit"),
        (GRAPHS["graph"], GraphInstance(points(2), [0, 1], [[0, 1]]), "does not fit"),
    ],
)
def test_a_wrong_observation_is_refused(space, observation, message):
    with pytest.raises(ValueError, match=message):
        quick(DQN, Spaces(space, Discrete(3))).predict(observation)


@pytest.mark.parametrize("items", [POINTS, Text(3), Dict(inner=POINTS)])
def test_items_that_are_not_plain_are_refused_when_the_agent_is_built(items):
    for algorithm in QUICK:
        with pytest.raises(TypeError, match="is not supported"):
            quick(algorithm, Spaces(Sequence(items), Discrete(3)))


def test_a_pipeline_is_refused_and_compile_goes_on_without():
    env = changing(POINTS)
    with pytest.warns(UserWarning, match="does not cover sets"):
        agent = trained(DQN, env, compile=True)
    assert same_state(weights(agent), weights(trained(DQN, changing(POINTS))))
    head = AgentHead(ArgMaxer(SimpleModelRunner(AgentBase(agent.policy.learner))))
    with pytest.raises(ValueError, match="need states of one size"):
        Agent(PipelinePolicy(head), agent.trajectory)


def test_replay_keeps_each_set_once_in_the_room_that_it_needs():
    sets = np.fromiter([points(20_000), *(points(3, seed) for seed in range(500))], object)
    no = np.zeros(500, bool)
    batch = Batch(sets[:-1], np.zeros(500, int), np.zeros(500), sets[1:], no, no)
    tracemalloc.start()
    (buffer := ReplayBuffer(Spaces(POINTS, Discrete(2)), 500)).add(batch)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 2 * sets[0].nbytes
    assert all(map(np.array_equal, buffer[:].next_observations, sets[1:]))


class Largest(Anything):
    """Pays the first number of the job that is picked. The env itself has no mask."""

    def __init__(self, most=4):
        super().__init__(Dict(jobs=POINTS), Discrete(30, start=1))
        self.most, self.paid = most, 0.0

    def act(self, action):
        self.t += 1
        self.paid = 0.0 if action is None else float(self.now["jobs"][action - 1, 0])
        size = 0 if self.t == 5 else self.rng.integers(2, self.most + 1)
        self.now = {"jobs": points(size, self.rng.integers(2**31))}

    def reward(self):
        return self.paid


class NotTheFirst(Largest):
    def legal_action_space_mask(self):
        return np.arange(30) > 0


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (PPO, {"n_steps": 16, "batch_size": 64, "n_epochs": 4}),
        (DQN, {"buffer_size": 500, "batch_size": 32}),
    ],
)
def test_select_from_learns_on_small_sets_and_serves_large_ones(algorithm, settings):
    settings = settings | {"select_from": "jobs", "gamma": 0, "learning_rate": 5e-3}
    agent = trained(algorithm, make_vec(Largest, 4), 800, **settings)
    sets = [points(30, seed) for seed in range(20)]
    picked = [
        jobs[action - 1, 0]
        for jobs, action in zip(sets, agent.predict({"jobs": sets}), strict=True)
    ]
    assert np.mean(picked) > 0.85


@both
@pytest.mark.parametrize("network", [None, Pointer, lambda: Pointer(4), lambda: Pooled(4)])
def test_select_from_keeps_to_the_items_and_the_envs_mask_everywhere(algorithm, network, tmp_path):
    env = make_vec(NotTheFirst, 20)
    agent = trained(algorithm, env, 160, select_from="jobs", network=network and network())
    state, mask = {"jobs": points(3)}, np.arange(30) != 1
    agent.save(tmp_path / "agent")
    loaded = load(tmp_path / "agent", **({"network": network()} if network else {}))
    assert {loaded.predict(state, mask, greedy=False) for _ in range(60)} <= {1, 3}
    assert loaded.controller()(state, mask) == agent.predict(state, mask)
    with pytest.raises(ValueError, match="Pass mask="):
        loaded.predict(state)
    env.reset()
    legal = [[0 < i < len(jobs) for i in range(30)] for jobs in env.state()["jobs"]]
    assert np.array_equal(agent.prob(env) > 0, legal)
    assert_export_matches(agent, env.state(), env.legal_action_space_mask())


def test_check_agent_passes_a_network_that_masks_padding_and_catches_one_that_does_not():
    class Careless(Pointer):
        def forward(self, x):
            return self.layer(x["jobs"][0]).mean(1)

    check_agent(quick(PPO, Largest(), select_from="jobs", network=Pointer()), Largest())
    with pytest.raises(ValueError, match="padding that is not masked"):
        check_agent(quick(PPO, Largest(), select_from="jobs", network=Careless(4)), Largest())


def test_an_items_score_follows_the_item():
    agent, jobs = quick(DQN, Largest(), select_from="jobs"), points(4)
    values = agent.action_values({"jobs": [jobs, jobs[::-1], points(9)]})
    assert values[0, :4] == pytest.approx(values[1, 3::-1], abs=1e-6)
    assert np.isfinite(values).sum(1).tolist() == [4, 4, 9]


def test_no_mask_is_stored_or_asked_for_that_the_set_itself_shows():
    assert trained(DQN, Largest(), select_from="jobs").trajectory.buffer[:].masks is None
    agent = trained(PPO, SchedulingEnv(), select_from="jobs")
    assert agent.predict({"jobs": points(1)}) == 0
    assert_export_matches(
        agent, {"jobs": np.fromiter(map(points, range(1, 41)), object)}, np.ones((40, 40), bool)
    )


@pytest.mark.parametrize(("n", "message"), [(0, "no item that is legal"), (31, "has 31 items")])
def test_select_from_refuses_a_set_that_its_actions_cannot_serve(n, message):
    class Odd(Largest):
        def state(self):
            return {"jobs": points(n)}

    agent = quick(PPO, Odd(), select_from="jobs")
    with pytest.raises(ValueError, match=message):
        agent.predict({"jobs": points(n)})
    with pytest.raises(ValueError, match=message):
        run(agent, Odd(), StopAfterNSteps(2))


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        (PPO, Largest(), {"select_from": "job"}, "a Sequence under that key"),
        (DQN, Spaces(POINTS, Discrete(3)), {}, "needs a Dict observation"),
        (PPO, Spaces(Dict(jobs=POINTS), POINT), {}, "needs Discrete actions"),
        (PPO, Largest(), {"memory": "gru"}, "combined with memory"),
        (PPO, Largest(), {"share_features": True}, "combined with share_features"),
        (DQN, Largest(), {"dueling": True}, "combined with dueling"),
        (MAPPO, Solo(Largest()), {}, "team's agent"),
    ],
)
def test_select_from_is_refused_where_it_cannot_work(algorithm, env, settings, message):
    with pytest.raises(ValueError, match=message):
        algorithm(env, **{"select_from": "jobs"} | settings)


def test_only_the_listed_parts_are_normalised(tmp_path):
    space = Dict(a=POINT, b=Dict(a=POINT), c=POINTS, d=POINTS)
    trained(PPO, changing(space), normalize_observations=["a", "c"]).save(tmp_path / "agent")
    counts = [name for name in weights(load(tmp_path / "agent")) if name.endswith("count")]
    assert [name.split(".")[2] for name in counts if name.startswith("inputs")] == ["0", "2"]


def test_a_teams_keys_are_those_of_a_players_observation():
    agent = MAPPO(Solo(changing(Dict(a=POINT, b=POINT))), normalize_observations=["b"])
    assert agent.policy.learner.model.inputs.normalize == [False, True, False, True, False]


@pytest.mark.parametrize(
    ("space", "message"), [(Dict(speed=POINT), r"It has \['speed'\]"), (POINT, "Pass True")]
)
def test_a_key_to_normalise_must_exist(space, message):
    with pytest.raises(ValueError, match=message):
        PPO(Spaces(space, Discrete(2)), normalize_observations=["sped"])


@pytest.mark.parametrize("algorithm", [PPO, PQN])
def test_one_long_set_does_not_pad_a_whole_rollout(algorithm):
    class OneLong(Largest):
        drawn = 0

        def act(self, action):
            self.t, self.drawn = self.t + 1, self.drawn + 1
            self.now = {"jobs": points(500 if self.drawn == 3 else 2)}

    sizes, network = [], Pooled(4)
    network.layer.register_forward_hook(
        lambda layer, x, output: sizes.append(x[0].shape[:2].numel())
    )
    env = OneLong()
    run(algorithm(env, network=network, n_steps=600, n_epochs=1), env, StopAfterNSteps(600), seed=0)
    assert 500 < max(sizes) <= 256 * 500


@pytest.mark.parametrize("stack", [False, True])
def test_a_waiting_players_blank_set_has_one_item_to_pick(stack):
    space = Sequence(Box(0, 1, (2,)), stack=stack)
    assert placeholder(space) in space and len(placeholder(space)) == 1
