"""The recipes that train one algorithm on whichever env `--env` names."""

import dataclasses
import sys
from collections.abc import Callable

from rlcore import Experiment, algorithms
from rlcore.algorithms import Algorithm
from rlcore.experiments.recipes.envs import NamesItsEnv
from rlcore.experiments.recipes.training import TrainingOnLanes
from rlcore.wrappers import MaxTimeoutEnv


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnyEnv(TrainingOnLanes, NamesItsEnv):
    """Training on an env from Gymnasium's registry, or from a user's file."""

    lanes: int = 1
    arrays: bool = False
    """Step all lanes at once in arrays. CartPole, Pendulum, Acrobot and MountainCar can do this."""
    eval_max_steps: int = 10_000
    """After how many steps an evaluation cuts an episode, if the env has no time limit."""

    def train(self, algorithm: type[Algorithm]) -> Experiment:
        """Build the experiment that trains `algorithm` on the env."""
        make = self.env_maker()
        env = make.lanes(self.lanes, self.arrays)
        in_arrays = self.arrays and make.id is not None
        test_env = make.lanes(self.eval_episodes, arrays=True) if in_arrays else make()
        agent = self.agent(algorithm, env)
        if names := ", ".join(make.left_out):
            print(f"rlcore: The agent reads numbers, so it is not shown {names}.", file=sys.stderr)
        if make.id is None or in_arrays:
            return self.experiment(agent, env, env=test_env, max_episode_steps=self.eval_max_steps)
        if test_env.get_attr("spec").max_episode_steps is None:
            test_env = MaxTimeoutEnv(test_env, self.eval_max_steps)
        return self.experiment(agent, env, env=test_env)


def recipe_for(algorithm: type[Algorithm]) -> Callable[[AnyEnv], Experiment]:
    """Make a recipe whose config has the algorithm's settings and those of `AnyEnv`."""

    def recipe(config: AnyEnv) -> Experiment:
        return config.train(algorithm)

    recipe.__annotations__["config"] = dataclasses.make_dataclass(
        "Config", [], bases=(algorithm.settings_class, AnyEnv), frozen=True, kw_only=True
    )
    return recipe


dqn = recipe_for(algorithms.DQN)
qrdqn = recipe_for(algorithms.QRDQN)
rainbow = recipe_for(algorithms.Rainbow)
pqn = recipe_for(algorithms.PQN)
ppo = recipe_for(algorithms.PPO)
sac = recipe_for(algorithms.SAC)
td3 = recipe_for(algorithms.TD3)
tqc = recipe_for(algorithms.TQC)
crossq = recipe_for(algorithms.CrossQ)
q_learning = recipe_for(algorithms.QLearning)
