import collections
import errno
import functools
import io
import itertools
import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from mpe2.simple_spread import simple_spread
from pettingzoo.classic.connect_four import connect_four

from rlcore import (
    MultiAgentPolicy,
    PerLane,
    RandomPolicy,
    StopAfterNEpisodes,
    StopAfterNoImprovement,
    StopAfterNSteps,
    StopOnReturn,
    StopSignal,
    current_run,
    run,
)
from rlcore._base.checks import MistakeError, UsageError
from rlcore._persist import archive
from rlcore.algorithms import DQN, PPO, SAC, SARSA
from rlcore.envs import KuhnPokerEnv, TicTacToeEnv, TwoStepGameEnv, as_env, make, make_vec
from rlcore.hooks import (
    Checkpoint,
    CSVLog,
    DoEveryNSteps,
    Evaluate,
    MultiAgentHook,
    Progress,
    RecordVideo,
    StepsPerEpisode,
    TensorBoard,
    TotalRewardPerEpisode,
)
from rlcore.hooks.loggers import buffered
from rlcore.wrappers import MaxTimeoutEnv, StackFramesEnv
from tests.hooks.resuming import Budget, Crash, Trap, cart_pole, script, self_play, single
from tests.hooks.test_logs import read_csv, read_events
from tests.hooks.test_video import Grey, states
from tests.loop_parts import Bandit, Count, Noisy, zero

ROOT = Path(__file__).parents[2]
NOISY = single(Noisy)


@pytest.fixture(autouse=True)
def rows_reach_the_file_at_once(monkeypatch):
    monkeypatch.setattr(buffered, "_FLUSH_SECONDS", 0)


def dqn(env, hidden=(8,), **settings):
    pace = {"learning_starts": 10, "batch_size": 8, "train_freq": 4, "gradient_steps": 1}
    return DQN(env, hidden=hidden, buffer_size=50, **pace, **settings)


def ppo(env):
    return PPO(env, hidden=(8,), n_steps=8, batch_size=16, n_epochs=1, normalize_observations=True)


EXPERIMENTS = {
    "a user's env": NOISY,
    "wrappers": single(lambda: StackFramesEnv(MaxTimeoutEnv(cart_pole(), 17), 2)),
    "Box2D": single(lambda: make("LunarLander-v3", max_episode_steps=40)),
    "MuJoCo": single(lambda: make("Hopper-v5"), RandomPolicy),
    "lanes": single(lambda: make_vec(Noisy, 3), lambda env: PerLane(Bandit)),
    "Gymnasium's lanes": single(lambda: as_env(gymnasium.make_vec("CartPole-v1", 2))),
    "turns": single(KuhnPokerEnv),
    "PettingZoo turns": single(lambda: as_env(connect_four.env()), RandomPolicy),
    "PettingZoo at once": single(lambda: as_env(simple_spread.parallel_env()), RandomPolicy),
    "a game on lanes": single(lambda: make_vec(TwoStepGameEnv, 2), RandomPolicy),
    "self-play": self_play(),
    "DQN": single(cart_pole, dqn),
    "DQN self-play": self_play(dqn),
    "PPO on lanes": single(lambda: make_vec("CartPole-v1", 2), ppo),
    "PPO self-play": self_play(ppo),
    "SAC": single(
        lambda: make("Pendulum-v1"),
        lambda env: SAC(env, hidden=(8,), buffer_size=99, learning_starts=60, batch_size=4),
    ),
    "SARSA": single(lambda: make("FrozenLake-v1"), lambda env: SARSA(env)),
}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_crashes_and_a_raised_budget_change_nothing(name, tmp_path):
    build = EXPERIMENTS[name]
    expected = script(build, tmp_path / "whole", every=None)
    for step in (9, 37):
        with pytest.raises(Crash):
            script(build, tmp_path, 71, Trap(step))
    script(build, tmp_path, 71)
    steps = []
    assert (
        script(build, tmp_path, 90, Trap(0, lambda: steps.append(current_run().step))) == expected
    )
    assert min(steps) > 71


@pytest.mark.parametrize("name", ["a user's env", "self-play"])
def test_a_run_can_be_resumed_at_every_step(name, tmp_path):
    build = EXPERIMENTS[name]
    for steps in range(1, 45):
        result = script(build, tmp_path, steps, stop=Budget)
    assert result == script(build, tmp_path / "whole", 44, every=None)


def test_worker_lanes(tmp_path):
    workers = single(lambda: make_vec("CartPole-v1", 2, processes=1))
    plain = single(lambda: make_vec("CartPole-v1", 2))
    script(plain, tmp_path, 30)
    script(workers, tmp_path, 50)
    assert script(plain, tmp_path) == script(plain, tmp_path / "whole", every=None)


def test_a_finished_run_takes_no_more_steps(tmp_path):
    first = script(NOISY, tmp_path)
    assert script(NOISY, tmp_path, trap=Trap(0)) == first
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        ".lock",
        "run-1-step-000000078.safetensors",
        "run-1-step-000000090-end.safetensors",
    ]


@pytest.mark.parametrize("name", ["a user's env", "DQN"])
def test_a_script_with_two_runs_resumes_in_the_right_one(name, tmp_path):
    two = functools.partial(script, EXPERIMENTS[name], first=40, steps=50)
    for step in (3, 33):
        with pytest.raises(Crash):
            two(tmp_path, trap=Trap(step))
    expected = two(tmp_path / "whole", every=None)
    assert two(tmp_path) == two(tmp_path) == expected
    with pytest.warns(UserWarning, match="stays ended at step 40"):
        assert two(tmp_path, first=45) == expected


def start(folder, how="none", step=0):
    command = [sys.executable, "-m", "tests.hooks.resuming", str(folder), how, str(step)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


def latest(folder):
    return max((folder / "checkpoints").glob("run-*.safetensors"))


def test_real_processes_are_killed_and_signalled(tmp_path):
    for how, step, status, saved in [
        ("SIGKILL", 11, -signal.SIGKILL, 0),
        ("saving", 30, -signal.SIGKILL, 26),
        ("SIGTERM", 45, 143, 45),
        ("SIGINT", 50, -signal.SIGINT, 50),  # A shell shows this as 130.
        ("SIGKILL", 88, -signal.SIGKILL, 78),
    ]:
        done = start(tmp_path, how, step)
        assert done.returncode == status, done.stderr
        assert latest(tmp_path).name == f"run-1-step-{saved:09}.safetensors"
    assert start(tmp_path).stdout.strip() == str(script(NOISY, tmp_path / "whole", every=None))
    assert len(list((tmp_path / "checkpoints").iterdir())) == 3


def test_signal_handlers_are_put_back_and_threads_need_none(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    send = Trap(4, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        run(zero, Count(), StopAfterNSteps(9), [Checkpoint(tmp_path), send])
    assert signal.getsignal(signal.SIGTERM) is before
    hook = Checkpoint(tmp_path)
    thread = threading.Thread(target=run, args=(zero, Count(), StopAfterNSteps(9), [hook, Trap()]))
    thread.start()
    thread.join()
    assert hook.resumed_from == 4


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_ends_the_script_even_if_its_step_fails(tmp_path, number, ending):
    before = signal.signal(number, signal.default_int_handler)  # A background job ignores Ctrl-C.
    hooks = [Checkpoint(tmp_path), Trap(4, lambda: signal.raise_signal(number)), Trap(4)]
    try:
        with pytest.raises(ending), pytest.warns(UserWarning, match="signal to stop: Crash"):
            run(zero, Count(), StopAfterNSteps(9), hooks)
    finally:
        signal.signal(number, before)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork().")
def test_a_process_that_is_forked_during_the_run_can_be_terminated(tmp_path):
    statuses = []

    def fork():
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    run(zero, Count(), StopAfterNSteps(4), [Checkpoint(tmp_path), Trap(4, fork)])
    assert statuses == [-signal.SIGTERM]


def test_two_live_processes_cannot_share_a_folder(tmp_path):
    others = []
    script(NOISY, tmp_path, 20, Trap(20, lambda: others.append(start(tmp_path))))
    assert others[0].returncode == 1 and "Another run is using" in others[0].stderr
    assert script(NOISY, tmp_path) == script(NOISY, tmp_path / "whole", every=None)


@pytest.mark.parametrize("damage", [lambda raw: raw[:-9], lambda raw: raw[:-1] + b"?", bytes])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, damage):
    expected = script(NOISY, tmp_path)
    latest(tmp_path).write_bytes(b"" if damage is bytes else damage(latest(tmp_path).read_bytes()))
    with pytest.warns(UserWarning, match="damaged; resuming from run-1-step-000000078"):
        assert script(NOISY, tmp_path) == expected


def test_with_no_sound_checkpoint_nothing_is_overwritten(tmp_path):
    expected = script(NOISY, tmp_path)
    for path in (tmp_path / "checkpoints").glob("run-*"):
        path.write_bytes(b"junk")
    with pytest.raises(UsageError, match="No earlier checkpoint"):
        script(NOISY, tmp_path)
    assert len(read_csv(tmp_path / "metrics.csv")) == len(expected["log"])


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left"):
        script(NOISY, tmp_path, 40, Trap(30, lambda: patch.setattr("os.fsync", full)))
    assert latest(tmp_path).name == "run-1-step-000000026.safetensors"
    assert script(NOISY, tmp_path) == script(NOISY, tmp_path / "whole", every=None)


def test_the_kept_agent_and_both_logs_go_back_with_the_checkpoint(tmp_path):
    def attempt(steps, crash=None):
        evaluation = Evaluate(every=4, keep_best=tmp_path / "best", score=lambda r: agent.updates)
        agent = Bandit()
        hooks = [CSVLog(tmp_path / "log.csv"), TensorBoard(tmp_path / "events"), evaluation]
        run(agent, Count(), StopAfterNSteps(steps), [*hooks, Checkpoint(tmp_path, 5), Trap(crash)])

    with pytest.raises(Crash):
        attempt(99, crash=9)
    assert (tmp_path / "best").read_text().startswith("8 ")
    attempt(7)
    assert (tmp_path / "best").read_text().startswith("4 ")
    rows = read_csv(tmp_path / "log.csv")
    assert [step for step, _, _ in rows] == [3] * 2 + [4] * 4 + [6] * 2
    assert read_events(tmp_path / "events") == sorted(rows)


def test_a_video_goes_on_in_the_middle_of_an_episode(tmp_path):
    for steps in (4, 6):
        hooks = [RecordVideo(tmp_path / "a.gif"), Checkpoint(tmp_path)]
        run(zero, Grey(), StopAfterNSteps(steps), hooks)
    assert states(tmp_path / "a.gif") == [0, 1, 2, 3] * 2


class Other(Count):
    pass


class Wider(Count):
    def action_space(self):
        return Discrete(3)


class Networked(Bandit):
    def __init__(self, width=2, table=3):
        super().__init__()
        self.network, self.table = torch.nn.Linear(1, width), np.zeros(table)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"env": Wider()}, r"action space was Discrete\(2\), and is now Discrete\(3\)"),
        ({"env": Other()}, "env was Count, and is now Other"),
        ({"env": make_vec(Count, 2)}, "lanes was 1.*now 2"),
        ({"agent": Bandit()}, "agent was Networked, and is now Bandit"),
        ({"agent": Networked(width=5)}, "size mismatch for weight"),
        ({"agent": Networked(table=4)}, r"Networked.table was of shape \(3,\)"),
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"also": {"pool": []}}, "also was"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, change, message):
    def attempt(agent=None, env=None, hook=None, seed=0, also=None):
        checkpoint = Checkpoint(tmp_path, also=also)
        env = Count() if env is None else env
        run(agent or Networked(), env, None, [hook, checkpoint], seed=seed)
        return checkpoint.resumed_from

    assert attempt() is None
    with pytest.raises(UsageError, match=f"(?s)does not fit.*{message}"):
        attempt(**change)
    assert attempt(hook=Progress(file=io.StringIO())) == 3


def test_another_network_is_refused_by_name(tmp_path):
    script(single(cart_pole, dqn), tmp_path, 5)
    with pytest.raises(UsageError, match="does not fit.*network differs"):
        script(single(cart_pole, lambda env: dqn(env, hidden=(9,))), tmp_path)


def test_settings_come_from_the_script_and_envs_from_the_checkpoint(tmp_path):
    def attempt(steps, rate, pay, gravity):
        agent, env, pole = Bandit(rate), Count(pay=pay), cart_pole()
        pole.gravity = gravity
        raise_pay = DoEveryNSteps(2, lambda t, agent, env: env.set_attr("pay", 7))
        checkpoint = Checkpoint(tmp_path, also={"pole": pole})
        run(agent, env, StopAfterNSteps(steps), [raise_pay, checkpoint])
        return agent.rate, agent.updates, env.pay, pole.gravity

    attempt(2, rate=0.1, pay=1, gravity=9.8)
    with pytest.warns(UserWarning, match="built CartPoleEnv.gravity with other.*set_attr"):
        assert attempt(3, rate=0.5, pay=2, gravity=1.0) == (0.5, 3, 7, 9.8)


def test_a_new_learning_rate_comes_from_the_script(tmp_path):
    first = script(single(cart_pole, dqn), tmp_path, 40)
    frozen = single(cart_pole, lambda env: dqn(env, learning_rate=0.0))
    assert script(frozen, tmp_path, 60)["weights"] == first["weights"]


def test_progress_that_is_back_where_it_began_is_no_setting(tmp_path):
    class Goal(Count):
        def __init__(self, draw):
            super().__init__()
            self.goal = draw

        def reset(self):
            super().reset()
            self.goal = 0

    run(zero, Goal(0), StopAfterNSteps(2), Checkpoint(tmp_path))
    with pytest.warns(UserWarning, match="Goal.goal"):
        run(zero, env := Goal(1), StopAfterNSteps(2), Checkpoint(tmp_path))
    assert env.goal == 0


@pytest.mark.parametrize(
    ("first", "second", "steps"),
    [
        (lambda: StopAfterNEpisodes(2), lambda: StopAfterNEpisodes(2), 6),
        (lambda: StopAfterNEpisodes(2), lambda: StopAfterNEpisodes(3), 9),
        (lambda: StopAfterNEpisodes(2), lambda: StopAfterNSteps(8), 8),
        (lambda: StopAfterNSteps(6), lambda: StopSignal() | StopAfterNEpisodes(3), 9),
        (lambda: StopOnReturn(3, 2), lambda: StopOnReturn(3, 4), 12),
        (*[functools.partial(StopAfterNoImprovement, int, n) for n in (1, 3)], 12),
    ],
)
def test_stop_conditions_go_on_with_the_scripts_limits(tmp_path, first, second, steps):
    for stop in (first, second):
        run(zero, env := Count(), stop(), Checkpoint(tmp_path))
    assert env.acts == steps


def test_a_plateau_is_remembered(tmp_path):
    for patience in (2, 2, 3):
        hook = Evaluate(every=2, episodes=1)
        run(zero, Count(), hook.plateau(patience), [hook, Checkpoint(tmp_path)])
        assert len(hook.history) == patience + 1


def test_also_is_restored_in_place_and_stays_shared(tmp_path):
    class Holder(StepsPerEpisode):
        pass

    def attempt(steps):
        counts, table, seen = collections.Counter(a=0), np.zeros(1), collections.deque([0], 2)
        holder = Holder()
        holder.counts = counts

        @DoEveryNSteps().do
        def note(t, agent, env):
            holder.counts["a"] += 1
            table[0] += 2
            seen.append(t)

        also = {"counts": counts, "table": table, "seen": seen}
        run(zero, Count(), StopAfterNSteps(steps), [holder, note, Checkpoint(tmp_path, also=also)])
        return counts["a"], table[0], list(seen)

    attempt(4)
    assert attempt(5) == (5, 10, [4, 5])


def test_a_snapshot_is_never_loaded_into_the_agent_whose_place_it_took(tmp_path):
    def attempt(folder, steps):
        agent = Bandit()
        pool = [agent]
        renew = DoEveryNSteps(9, lambda t, a, e: pool.__setitem__(0, agent.for_evaluation()))
        team = MultiAgentPolicy(lambda: {"X": agent, "O": agent})
        hooks = [renew, Checkpoint(tmp_path / folder, also={"pool": pool})]
        run(team, TicTacToeEnv(), StopAfterNSteps(steps), hooks, seed=0)
        return agent.weights.tolist(), pool[0].weights.tolist()

    attempt("parts", 14)
    assert attempt("parts", 17) == attempt("whole", 17)


@pytest.mark.parametrize("changed", [False, True])
def test_an_unseeded_agent_that_joins_after_the_checkpoint_starts_as_it_would(tmp_path, changed):
    def attempt(folder, steps):
        env, regular = TicTacToeEnv(), RandomPolicy()
        late = dqn(env)
        weights = list(late.policy.learner.model.parameters())

        @DoEveryNSteps(10).do
        def change(t, agent, env):
            for weight in weights * (changed and t == 10):
                weight.detach().fill_(0.1)

        team = MultiAgentPolicy(
            lambda: {"X": regular, "O": late if current_run().step > 20 else regular}
        )
        hooks = [change, Checkpoint(tmp_path / folder)]
        run(team, env, StopAfterNSteps(steps), hooks, seed=0)
        return [w.tolist() for w in weights], late.policy.learner.updates

    attempt("parts", 15)
    whole = attempt("whole", 79)
    assert attempt("parts", 79) == whole and whole[1] > 0


class Simulated(Count):
    """Keeps its state in a generator."""

    def reset(self):
        super().reset()
        self.simulator = (t for t in range(1, 9))
        self.shown = 0

    def act(self, action):
        super().act(action)
        self.shown = next(self.simulator)

    def state(self):
        return self.shown


class Unrepeatable(gymnasium.Env):
    observation_space, action_space = Discrete(10**6), Discrete(2)

    def reset(self, seed=None):
        self.simulator = (t for t in range(1, 9))
        return secrets.randbelow(10**6), {}

    def step(self, action):
        return secrets.randbelow(10**6), 1.0, next(self.simulator) == 3, False, {}


@pytest.mark.filterwarnings("ignore:Simulated.simulator can't be stored")
@pytest.mark.parametrize("lanes", [False, True])
@pytest.mark.parametrize("kind", [Simulated, Unrepeatable])
def test_an_env_that_cannot_be_restored_is_refused_or_starts_a_new_episode(tmp_path, kind, lanes):
    def attempt(stop, exact=True):
        env, total = make_vec(kind, 1) if lanes else kind(), TotalRewardPerEpisode()
        run(agent := Bandit(), env, stop, [total, Checkpoint(tmp_path, exact=exact)], seed=0)
        return total.rewards, agent.updates

    attempt(StopAfterNSteps(5))
    with pytest.raises(UsageError, match="can't be resumed exactly.*--inexact"):
        attempt(StopAfterNEpisodes(2))
    with pytest.warns(UserWarning, match="The resume is not exact"):
        assert attempt(StopAfterNEpisodes(2), exact=False) == ([3, 3], 8)


def test_a_line_up_may_hold_a_function_that_it_makes_itself(tmp_path):
    def attempt(folder, steps):
        team = MultiAgentPolicy(lambda: {"X": lambda env: env.legal_action_space()[0], "O": agent})
        agent = Bandit()
        run(team, TicTacToeEnv(), StopAfterNSteps(steps), Checkpoint(tmp_path / folder), seed=0)
        return agent.weights.tolist()

    assert attempt("parts", 2) != attempt("parts", 19) == attempt("whole", 19)


def test_mistakes(tmp_path):
    (tmp_path / "file").touch()
    nested = DoEveryNSteps(1, lambda t, agent, env: run(agent, env, None, Checkpoint(tmp_path)))
    for message, build in {
        "outermost": lambda: nested,
        "just one": lambda: [Checkpoint(tmp_path), Checkpoint(tmp_path / "b")],
        "directly": lambda: MultiAgentHook({"X": Checkpoint(tmp_path)}),
        "in place": lambda: Checkpoint(tmp_path, also={"count": 0}),
        r"also\['count'\]": lambda: Checkpoint(tmp_path, also={"count": itertools.count()}),
        "by name": lambda: Checkpoint(tmp_path, also=[[]]),
        "keep must": lambda: Checkpoint(tmp_path, keep=0),
        "Can't write": lambda: Checkpoint(tmp_path / "file"),
    }.items():
        with pytest.raises(MistakeError, match=message):
            run(RandomPolicy(), TicTacToeEnv(), None, build())


def test_the_stored_sample_of_version_1_still_resumes(tmp_path):
    # Made by script(NOISY, folder, 40). Later releases must go on opening it.
    shutil.copytree(Path(__file__).with_name("checkpoint_v1"), tmp_path, dirs_exist_ok=True)
    assert archive.read(latest(tmp_path), "checkpoint")[0]["agent"] == "Bandit"
    result = script(NOISY, tmp_path, 40, Trap(0))
    assert len(result["diary"][0]) == 40 and [record.step for record in result["history"]] == [29]
    assert len(script(NOISY, tmp_path, 50)["diary"][0]) == 50
