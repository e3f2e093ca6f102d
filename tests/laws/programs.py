"""Draws a user's program from a seed: which parts it has, and what each of them holds.

A part is named by its class in `parts.py` or in rlcore, or else by the role of a user's function.
"""

import dataclasses
import random

from tests.laws import parts, values
from tests.laws.values import Plan

STEPS = 36
TURN_BASED = ["TurnBasedMaze", "Board"]
GAMES = [*TURN_BASED, "SimultaneousMaze"]
ENVS = ["Maze", "ListedMaze", "ContinuousMaze", "GymMaze", *GAMES]
OWN_WRAPPERS = ["Bonus", "Mirror", "ChangingTimeout", "OwnRewardTransform"]
WITH_FUNCTIONS = ["RewardTransformedEnv", "StateTransformedEnv"]
BUILT_IN_WRAPPERS = [
    *("MaxTimeoutEnv", "RepeatActionEnv", "StateCachedEnv", "StackFramesEnv", "FlattenStateEnv"),
    *("ActionTransformedEnv", "LegalActionsEnv", *WITH_FUNCTIONS),
]
CARELESS_WRAPPERS = ["CarelessMirror", "Sticky", "Twice", "Lenient", "Opening"]
POLICIES = [
    *("OwnPolicy", "OwnRandomPolicy", "OwnLearnedPolicy", "OwnExplorer", "OwnDQN", "OwnNetwork"),
    *("OwnPipe", "PlainPipelineStep", "UCB", "PPO"),
    *("policy_function", "reward_transform", "postprocess"),
]
HOOKS = ["Diary", "Totals", "Tuner", "LuckLogger", "hook_function"]
RESETS = [None, None, "ResetAfterNSteps", "OwnReset", "reset_function"]
EVALUATIONS = ["run", "sampling", "snapshot", "hook", "named at start", "named at end"]

NEED_DISCRETE_ACTIONS = {
    *("OwnExplorer", "OwnDQN", "OwnNetwork", "UCB", "ActionTransformedEnv", "LegalActionsEnv"),
    *("Mirror", "CarelessMirror", "Lenient"),
}
WITHOUT_SETS = {
    *("ContinuousMaze", "ArrayMaze", "GymMaze", "Board", "StackFramesEnv", "FlattenStateEnv"),
    *("OwnNetwork", "OwnPipe", "PlainPipelineStep"),
}
HOLD_NOTHING = {None, "UCB", "PPO", "ResetAfterNSteps", *BUILT_IN_WRAPPERS} - {*WITH_FUNCTIONS}
AWKWARD = "awkward"
"""The name of the one attribute that may hold a handle, or something that can't be stored."""


@dataclasses.dataclass
class Program:
    seed: int
    env: str
    lanes: int = 0  # With 0, the env is not vectorised.
    gymnasium_lanes: bool = False
    shows_sets: bool = False  # Whether the state is a set, which agents pick from, and a graph.
    wrappers: list = dataclasses.field(default_factory=list)  # Round each env, innermost first.
    round_lanes: list = dataclasses.field(default_factory=list)
    careless: str | None = None  # The wrapper that sends illegal actions inwards, if there is one.
    policies: list = dataclasses.field(default_factory=list)
    in_league: bool = False
    hooks: list = dataclasses.field(default_factory=list)
    by_seat: bool = False  # Whether the hooks follow one player only.
    own_stop: bool = False
    reset: str | None = None
    form: str = "object"  # How the user's functions hold their values.
    plans: dict = dataclasses.field(default_factory=dict)  # By part, and then by attribute.

    evaluation: str = "run"
    evaluates_while_saving: bool = False
    every: int = 5  # The steps between two checkpoints or evaluations.
    cut: int = 1  # The step at which the first start of the script ends.
    crashes: bool = False  # Whether it ends by an exception, or by a smaller step limit.

    def holds(self, kinds):
        plans = [own[AWKWARD] for own in self.plans.values() if AWKWARD in own]
        return any(plan.kinds() & set(kinds) for plan in plans)


def draw_program(seed, careless=False):
    rng = random.Random(seed)
    program = Program(seed, rng.choice(ENVS), lanes=rng.choice([0, 0, 1, 3]))
    is_game = program.env in GAMES

    def some(names, n):
        return rng.sample([name for name in names if suits(name, program.env)], n)

    program.wrappers = some(OWN_WRAPPERS + BUILT_IN_WRAPPERS, rng.randrange(4))
    if careless:
        (program.careless,) = some(CARELESS_WRAPPERS, 1)
        program.wrappers.insert(rng.randint(0, len(program.wrappers)), program.careless)
    if program.lanes and program.env not in TURN_BASED and rng.random() < 0.6:
        wrap_the_lanes(program, rng)

    program.policies = some(POLICIES, rng.choice([1, 2]) if is_game else 1)
    is_alone = len(program.policies) == 1 and program.policies != ["policy_function"]
    program.in_league = is_game and is_alone and rng.random() < 0.5
    program.hooks = some(HOOKS, rng.randrange(4))
    if program.env == "GymMaze" and rng.random() < 0.5:
        program.hooks.append("Curriculum")
    program.by_seat = is_game and rng.random() < 0.3
    program.own_stop, program.reset = rng.random() < 0.5, rng.choice(RESETS)
    program.form = rng.choice(list(parts.FORMS))
    program.plans = draw_plans(program, rng)

    program.evaluation, program.evaluates_while_saving = rng.choice(EVALUATIONS), rng.random() < 0.3
    if program.evaluation == "snapshot" and program.policies == ["policy_function"]:
        program.evaluation = "hook"  # A function has no `snapshot` method.
    program.every, program.cut = rng.choice([5, 7, 11]), rng.randrange(1, STEPS - 3)
    program.crashes = program.own_stop or rng.random() < 0.5
    names = [program.env, *program.wrappers, *program.round_lanes, *program.policies]
    # Together these two can leave only an action for which there is no door to pick.
    has_door = not {"LegalActionsEnv", "ActionTransformedEnv"} <= {*names}
    program.shows_sets = WITHOUT_SETS.isdisjoint(names) and has_door and rng.random() < 0.6
    return program


def suits(name, env):
    if env == "ContinuousMaze":
        return name not in NEED_DISCRETE_ACTIONS
    return not (env in TURN_BASED and name == "RepeatActionEnv")


def wrap_the_lanes(program, rng):
    """Move the outer wrappers from each env to the lanes, and perhaps change the kind of lanes."""
    while program.wrappers and program.wrappers[-1] in BUILT_IN_WRAPPERS:
        program.round_lanes.insert(0, program.wrappers.pop())
    if program.wrappers[-1:] == ["CarelessMirror"] and program.env != "ListedMaze":
        program.wrappers.pop()
        program.careless = "BatchedCarelessMirror"
        program.round_lanes.insert(0, program.careless)
    if rng.random() < 0.4:
        program.round_lanes.insert(rng.randint(0, len(program.round_lanes)), "BatchedBonus")
    if not program.wrappers and "RepeatActionEnv" not in program.round_lanes:
        program.gymnasium_lanes = program.env == "GymMaze"
        program.env = "ArrayMaze" if program.env == "Maze" else program.env


def draw_plans(program, rng):
    names = [program.env, *program.wrappers, *program.round_lanes, *program.policies]
    names += [*program.hooks, program.reset, "OwnStop" if program.own_stop else None]
    if program.env == "GymMaze" and rng.random() < 0.5:
        names.append("GymBonus")
    holders = [name for name in names if name not in HOLD_NOTHING]

    plans = {holder: {} for holder in holders}
    for holder in holders:
        for index in range(rng.randrange(3)):
            ending = "_late" if rng.random() < 0.25 else ""
            plans[holder][f"{holder.lower()}_{index}{ending}"] = values.draw(rng, rng.randrange(4))
    if rng.random() < 0.35:
        kinds = rng.choice([values.UNSTORABLE, values.HANDLES])
        plans[rng.choice(holders)][AWKWARD] = values.draw(rng, rng.randrange(4), kinds)
    if len(holders) > 1 and rng.random() < 0.2:
        common = Plan("shared", (Plan("object", (values.draw(rng, 1), values.draw(rng, 1))),))
        for holder in rng.sample(holders, 2):
            plans[holder]["common"] = common
    return plans
