"""An agent trained on 5 to 10 jobs, beside simple rules on 40: python -m benchmarks.scheduling."""

from benchmarks.jobs import UNSEEN, experiment_of, main
from rlcore import RandomPolicy, evaluate

RULES = {
    "shortest first": lambda duration, weight: -duration,
    "heaviest first": lambda duration, weight: weight,
    "weight over duration": lambda duration, weight: weight / duration,
}


def following(rule):
    return lambda env: int(rule(*env.state()["jobs"].T).argmax())


def costs(seed):
    """Each policy's mean cost on the same 200 unseen episodes."""
    experiment = experiment_of("ppo-scheduling", seed)
    experiment.run(seed=seed)
    policies = {"agent": experiment.agent, "random": RandomPolicy()}
    policies |= {name: following(rule) for name, rule in RULES.items()}
    found = {
        name: -evaluate(policy, experiment.hook.env, 200, seed=UNSEEN + seed).mean
        for name, policy in policies.items()
    }
    return found | {
        "% above the best rule": 100 * (found["agent"] / min(map(found.get, RULES)) - 1)
    }


if __name__ == "__main__":
    main({"ppo-scheduling": (costs, 3)})
