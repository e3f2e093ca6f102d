"""`prob`, `predict`, `action_values` and `value` say what the agent does, and change nothing."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from rlcore import (
    AbstractEnv,
    AbstractPolicy,
    Agent,
    Dataset,
    MultiAgentPolicy,
    PerLane,
    RandomPolicy,
    StopAfterNSteps,
    evaluate,
    fit,
    load,
    run,
)
from rlcore._base.checks import UsageError
from rlcore.algorithms import DQN, MAPPO, PPO, QMIX, SAC, SARSA, TD3, FillInActions, QLearning
from rlcore.envs import TicTacToeEnv, TwoStepGameEnv, make_vec
from rlcore.hooks import Checkpoint, DoEveryNSteps, Evaluate
from rlcore.offline import BC, CQL, IQL, TD3BC, BehaviourQ
from rlcore.policies import UCB, EpsilonGreedy, Greedy, LearnedPolicy, OneStep, Softmax
from rlcore.wrappers import ActionTransformedEnv, ObservationFunctionEnv, central_critic_observer
from tests.algorithms.entries import same_state, weights

MASK = np.array([True, False, True, True])
REPLAY = {"hidden": (16,), "batch_size": 16, "learning_starts": 16, "learning_rate": 0.02}
ROLLOUT = {"hidden": (16,), "n_steps": 16, "n_epochs": 8, "learning_rate": 0.02}
SMALL = {DQN: REPLAY | {"train_freq": 1}, SAC: REPLAY, TD3: REPLAY, PPO: ROLLOUT}


class Arms(AbstractEnv):
    """One step, in which the actions pay 1, 9, 3 and 2. The second is illegal."""

    def __init__(self, actions=None):
        self.actions = Discrete(4) if actions is None else actions

    def reset(self):
        self.paid = None

    def act(self, action):
        place = action if isinstance(self.actions, Discrete) else self.actions.index(action)
        assert MASK[place]
        self.paid = (1.0, 9.0, 3.0, 2.0)[place]

    def state(self):
        return 0

    def reward(self):
        return self.paid or 0.0

    def is_terminated(self):
        return self.paid is not None

    def state_space(self):
        return Discrete(1)

    def action_space(self):
        return self.actions

    def legal_action_space_mask(self):
        return MASK


class Valve(AbstractEnv):
    """One step that pays 5, with a legal range that moves. It notes what it is sent."""

    def __init__(self):
        self.sent = []

    def reset(self):
        self.low, self.done = self.rng.uniform(0, 8), False

    def act(self, action):
        assert self.low <= float(action[0]) <= self.low + 0.5
        self.sent.append(action.copy())
        self.done = True

    def state(self):
        return np.float32([self.low / 8])

    def reward(self):
        return 5.0

    def is_terminated(self):
        return self.done

    def state_space(self):
        return Box(0, 1, (1,))

    def action_space(self):
        return Box(0, 10, (2,))

    def legal_action_space(self):
        return Box(np.array([self.low, 0]), np.array([self.low + 0.5, 10]), dtype=float)


def started(env):
    env.reset()
    return env


def built(cls, env, **settings):
    return cls(env, 0, **SMALL.get(cls, {}) | settings)


def table(explorer):
    agent = QLearning(Arms())
    agent.policy.explorer = explorer
    agent.policy.learner.model.table.values[0] = agent.policy.learner.model.table.values.new_tensor(
        [1, 9, 3, 3]
    )
    return agent


@pytest.mark.parametrize(
    ("explorer", "expected"),
    [
        (Greedy(), [0, 0, 1, 0]),
        (EpsilonGreedy(0.3), [0.1, 0, 0.8, 0.1]),
        (EpsilonGreedy(0.3, random_ties=True), [0.1, 0, 0.45, 0.45]),
        (Softmax(2.0), np.array([1, 0, np.e, np.e]) / (1 + 2 * np.e)),
        (Softmax(0), [0, 0, 1, 0]),
        (UCB(1), [1 / 3, 0, 1 / 3, 1 / 3]),
    ],
)
def test_prob_is_how_often_each_action_is_drawn(explorer, expected):
    agent, env = table(explorer), started(Arms())
    agent.seed(0)
    for policy in (agent, agent.policy, agent.snapshot(greedy=False), agent.for_evaluation(False)):
        assert policy.prob(env) == pytest.approx(expected)
    assert agent.snapshot().prob(env).tolist() == [0, 0, 1, 0]
    assert agent.prob(started(make_vec(Arms, 3))) == pytest.approx(np.tile(expected, (3, 1)))
    drawn = agent.predict([0] * 4000, MASK, greedy=False)
    assert np.bincount(drawn, minlength=4) / 4000 == pytest.approx(expected, abs=0.03)


def test_prob_of_warm_up_of_several_parts_and_of_random_play():
    env, even = started(Arms()), MASK / 3
    warming = LearnedPolicy(table(Greedy()).policy.learner, random_steps=5)
    policies = warming, RandomPolicy(), RandomPolicy().snapshot(), Agent(RandomPolicy(), OneStep())
    assert all(policy.prob(env) == pytest.approx(even) for policy in policies)
    lanes = started(make_vec(Arms, 2))
    assert PerLane(RandomPolicy).prob(lanes) == pytest.approx(np.tile(even, (2, 1)))
    pairs = started(Arms(MultiDiscrete([2, 2])))
    assert PPO(pairs, 0).prob(pairs) == pytest.approx([1, 0, 0.5, 0.5], abs=0.02)


@pytest.mark.parametrize("given", [[1, 2, 3], Discrete(3, start=1)])
def test_random_play_keeps_to_the_legal_ones_of_the_actions_that_it_is_given(given):
    policy, lanes = RandomPolicy(given), started(make_vec(Arms, 30))
    policy.seed(0)
    assert {policy.plan(started(Arms())) for _ in range(30)} == set(policy.plan(lanes)) == {2, 3}
    assert policy.prob(started(Arms())).tolist() == [0, 0, 0.5, 0.5]
    assert policy.prob(lanes).tolist() == [[0, 0, 0.5, 0.5]] * 30
    with pytest.raises(UsageError, match="no legal action"):
        run(RandomPolicy([1]), Arms())


def test_random_play_within_a_given_space():
    run(RandomPolicy(Box(np.float32([0, 3]), np.float32([10, 3]))), env := Valve(), seed=0)
    assert env.sent[0][1] == 3
    pairs, policy = started(Arms(MultiDiscrete([2, 2]))), RandomPolicy(MultiDiscrete([2, 1]))
    assert policy.plan(pairs).tolist() == [0, 0] and policy.prob(pairs).tolist() == [1, 0, 1, 0]


def test_prob_in_games():
    turns, at_once = started(TicTacToeEnv()), started(TwoStepGameEnv())
    turns.act(4)
    team = MultiAgentPolicy({"X": DQN(turns).snapshot(), "O": RandomPolicy()})
    for policy in (team, DQN(turns)):
        assert policy.prob(turns) == pytest.approx((np.arange(9) != 4) / 8)
    for game in (at_once, started(make_vec(TwoStepGameEnv, 3))):
        chances = MAPPO(game, 0).prob(game)
        assert list(chances) == list(game.players())
        assert all(p == pytest.approx(np.full(p.shape, 0.5), abs=0.02) for p in chances.values())


def test_prob_is_refused_where_it_is_not_known():
    class First(AbstractPolicy):
        def plan(self, env):
            return 0

    class Own(EpsilonGreedy):
        def explore(self, outputs, mask, rng, step):
            return np.zeros(len(outputs), int)

    class Planner(LearnedPolicy):
        def plan(self, env):
            return 0

    env = started(Arms())
    with pytest.raises(NotImplementedError, match="def prob"):
        Agent(First(), OneStep()).prob(env)
    with pytest.raises(UsageError, match="def probabilities"):
        table(Own()).prob(env)
    with pytest.raises(UsageError, match="discrete actions"):
        built(SAC, Valve()).prob(started(Valve()))
    with pytest.raises(UsageError, match="plan of its own"):
        Planner(table(Greedy()).policy.learner).prob(env)


def test_asking_during_a_run_changes_nothing_and_follows_the_seed():
    def trained(hook):
        agent = built(DQN, env := Arms())
        agent.policy.explorer = UCB(1)
        run(agent, env, StopAfterNSteps(30), hook, seed=0)
        return agent

    def ask(t, agent, env):
        agent.prob(env), agent.predict(0, MASK, greedy=False)
        agent.value(0, MASK), agent.action_values(0, MASK)

    asked, plain = trained([DoEveryNSteps(1, ask), Evaluate(every=9, episodes=2)]), trained(None)
    assert same_state(asked.state_dict(), plain.state_dict())
    draws = [
        [a.predict(0, greedy=False) for _ in range(20)] for a in (PPO(Arms(), 1), PPO(Arms(), 1))
    ]
    assert draws[0] == draws[1] and len(set(draws[0])) > 1


@pytest.mark.parametrize("cls", [DQN, QLearning, SARSA])
def test_action_values_are_the_rewards_learned_from(cls):
    agent = built(cls, env := Arms(), reward_transform=lambda r: 2 * r)
    run(agent, env, StopAfterNSteps(300), seed=0)
    assert agent.action_values(0, MASK) == pytest.approx([2, -np.inf, 6, 4], abs=0.1)
    assert agent.action_values([0, 0], MASK).shape == (2, 4)
    best = agent.action_values(0, MASK).max()
    assert agent.value(0, MASK) == best == agent.snapshot().value([0], MASK)[0]


@pytest.mark.parametrize("cls", [PPO, SAC, TD3])
@pytest.mark.parametrize("lanes", [None, 2])
def test_continuous_agents_keep_to_the_legal_box_and_learn_from_what_was_sent(cls, lanes):
    env = Valve() if lanes is None else make_vec(Valve, lanes)
    agent, seen = built(cls, env, **{"normalize_returns": True} if cls is PPO else {}), []
    push = agent.trajectory.push
    agent.trajectory.push = lambda batch, streams: (
        seen.append(batch.actions) or push(batch, streams)
    )
    run(agent, env, StopAfterNSteps(64), seed=0)
    sent = np.array([env.sent] if lanes is None else env.get_attr("sent"))
    assert sorted(np.concatenate(seen).tolist()) == sorted(sent.reshape(-1, 2).tolist())
    for greedy in (True, False):
        assert evaluate(agent, env, 4, seed=0, greedy=greedy).mean == 5
    legal = Box(np.float32([1, 2]), np.float32([1.5, 2]))
    assert agent.predict([0.5], legal) in legal
    with pytest.raises(NotImplementedError, match="no value for each discrete action"):
        agent.action_values([0.5], legal)


def test_warm_up_spreads_over_the_legal_box():
    agent = built(SAC, env := Valve(), learning_starts=60)
    run(agent, env, StopAfterNSteps(59), seed=0)
    rows = agent.trajectory.buffer[:]
    shares = (rows.actions[:, 0] - 8 * rows.observations[:, 0]) / 0.5
    assert np.histogram(shares, 3, (0.001, 0.999))[0].min() > 10


class WideValve(Valve):
    def act(self, action):
        self.done = True

    def legal_action_space(self):
        return self.action_space()


@pytest.mark.parametrize("cls", [PPO, SAC, TD3])
def test_value_is_the_return(cls):
    agent = built(cls, env := WideValve(), **{"normalize_returns": True} if cls is PPO else {})
    run(agent, env, StopAfterNSteps(200), seed=0)
    assert agent.value([0.5]) == pytest.approx(5, abs=0.4) and agent.value([[0.5]] * 3).shape == (
        3,
    )


def one_step_log(actions, rewards, space):
    zeros, ends = np.zeros((len(rewards), 1), np.float32), np.ones(len(rewards), bool)
    return Dataset(zeros, actions, rewards, zeros, ends, ~ends, action_space=space)


@pytest.mark.parametrize("cls", [IQL, TD3BC, CQL])
def test_offline_values_are_in_raw_units(cls):
    actions = np.linspace(-1, 1, 64, dtype=np.float32)[:, None]
    data = one_step_log(actions, np.full(64, 500.0), Box(-1, 1, (1,)))
    agent = cls(data, hidden=(16,), batch_size=16, learning_rate=0.02, tau=0.1)
    fit(agent, data, StopAfterNSteps(150), seed=0)
    assert agent.value([0.0]) == pytest.approx(500, rel=0.15)
    with pytest.raises(NotImplementedError, match="no value of a state"):
        BC(data).value([0.0])


@pytest.mark.parametrize(("cls", "settings"), [(CQL, {"conservative_weight": 0}), (BehaviourQ, {})])
def test_offline_action_values_are_in_raw_units(cls, settings):
    data = one_step_log(np.arange(64) % 2, 100.0 + 200 * (np.arange(64) % 2), Discrete(2))
    agent = cls(data, hidden=(16,), batch_size=16, learning_rate=0.02, **settings)
    fit(agent, data, StopAfterNSteps(150), seed=0)
    assert agent.action_values([0.0]) == pytest.approx([100, 300], rel=0.05)


def test_mappos_value_reads_every_player():
    game = started(TwoStepGameEnv())
    agent, seen = MAPPO(game, 0), {p: game.state(p) for p in game.players()}
    seen |= {"global_state": game.global_state()} if hasattr(game, "global_state") else {}
    learner, first = agent.policy.learner, game.players()[0]
    expected = learner.estimate_values(agent.policy.observe(game.view(first)))[0]
    assert agent.value(seen)[first] == expected
    assert set(agent.predict(seen, greedy=False)) == set(game.players())
    with pytest.raises(TypeError, match="all of them, for its critic"):
        agent.value({first: seen[first]})


def test_ucb_tries_each_legal_action_and_then_follows_its_bound():
    explorer, rng, q = UCB(2), np.random.default_rng(0), np.array([[1.0, 9, 3, 2]])
    assert {explorer.explore(q, MASK[None], rng, 0)[0] for _ in range(3)} == {0, 2, 3}
    for t in range(4, 60):
        counts = np.array(explorer.counts)[MASK]
        best = np.flatnonzero(MASK)[(q[0, MASK] + 2 * np.sqrt(np.log(t) / counts)).argmax()]
        assert explorer.explore(q, MASK[None], rng, 0)[0] == best


@pytest.mark.parametrize("cls", [QLearning, DQN])
def test_ucb_is_resumed_and_saved(cls, tmp_path):
    def script(folder, steps):
        agent = built(cls, env := make_vec(Arms, 2))
        agent.policy.explorer = UCB(3)
        run(agent, env, StopAfterNSteps(steps), Checkpoint(tmp_path / folder), seed=0)
        return agent

    script("parts", 20)
    resumed, whole = script("parts", 40), script("whole", 40)
    assert same_state(weights(resumed), weights(whole))
    whole.save(tmp_path / "agent")
    for agent in (resumed, load(tmp_path / "agent"), load(tmp_path / "agent", gamma=0.5)):
        assert vars(agent.policy.explorer) == {"c": 3, "counts": whole.policy.explorer.counts}


def test_a_table_learns_tic_tac_toe_and_is_saved(tmp_path):
    agent = QLearning(game := TicTacToeEnv(), learning_rate=0.5, exploration_steps=1_000)
    team = MultiAgentPolicy({"X": agent, "O": RandomPolicy()})
    run(team, game, StopAfterNSteps(5_000), seed=0)
    agent.save(tmp_path / "agent")
    loaded = MultiAgentPolicy({"X": load(tmp_path / "agent"), "O": RandomPolicy()})
    assert evaluate(loaded, game, 200, seed=0, player="X").mean > 0.6  # At random it is 0.3.
    with pytest.raises(UsageError, match="whole numbers"):
        agent.predict(np.full(18, 0.5), [True] * 9)


def test_a_table_of_floats_is_exported(tmp_path):
    run(agent := SARSA(game := TicTacToeEnv()), game, StopAfterNSteps(50), seed=0)
    agent.export(tmp_path / "agent.onnx")
    assert (tmp_path / "agent.onnx").stat().st_size > 0


WORDS, PAIRS = ["a", "b", "c", "d"], ((0, 1), (1, 0), (1, 1), None)


@pytest.mark.parametrize(
    ("cls", "actions", "lanes"),
    [
        (DQN, WORDS, None),
        (DQN, PAIRS, 2),
        (PPO, PAIRS, None),
        (PPO, range(9, 1, -2), 2),
        (QLearning, range(9, 1, -2), None),
        (SARSA, PAIRS, None),
        (SARSA, WORDS, 2),
    ],
)
def test_listed_actions_are_played_saved_and_predicted(cls, actions, lanes, tmp_path):
    env = Arms(actions) if lanes is None else make_vec(lambda: Arms(actions), lanes)
    run(agent := built(cls, env), env, StopAfterNSteps(160), seed=0)
    agent.save(tmp_path / "agent")
    loaded = load(tmp_path / "agent")
    assert loaded.predict(0, MASK) == actions[2]
    assert list(loaded.predict([0, 0], MASK)) == [actions[2]] * 2
    assert loaded.snapshot().prob(started(Arms(actions))).tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("lanes", [None, 2])
def test_teams_take_listed_actions(lanes):
    def named():
        return ActionTransformedEnv(TwoStepGameEnv(), ["a", "b"].index, ["a", "b"])

    def central():
        return ObservationFunctionEnv(named(), central_critic_observer)

    for cls, one, settings in [
        (MAPPO, named, {}),
        (QMIX, named, {"learning_starts": 2, "train_freq": 1}),
        (PPO, central, {"postprocess": FillInActions()}),
    ]:
        env = one() if lanes is None else make_vec(one, lanes)
        settings = settings if cls is QMIX else settings | {"n_steps": 4, "n_epochs": 1}
        agent = cls(env, hidden=(4,), **settings)
        run(agent, env, StopAfterNSteps(8), seed=0)
        assert agent.policy.learner.updates > 0


@pytest.mark.parametrize("cls", [BC, CQL, BehaviourQ])
def test_offline_agents_take_listed_actions(cls):
    data = one_step_log(["b"] * 16, np.ones(16), ["a", "b"])
    fit(
        agent := cls(data, hidden=(8,), batch_size=8, learning_rate=0.02),
        data,
        StopAfterNSteps(40),
        seed=0,
    )
    if cls is BehaviourQ:
        assert agent.action_values([0.0])[1] == pytest.approx(1, abs=0.2)
    else:
        assert agent.predict([0.0]) == "b"
