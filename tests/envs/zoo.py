"""Real PettingZoo envs, and PettingZoo's own checkers."""

import warnings

from mpe2.simple_spread import simple_spread
from pettingzoo import AECEnv
from pettingzoo.classic.connect_four import connect_four as four

with warnings.catch_warnings():  # PettingZoo's tests import its envs by their deprecated names.
    warnings.simplefilter("ignore", DeprecationWarning)
    from pettingzoo.test import api_test, parallel_api_test

connect_four = four.env
spread = simple_spread.parallel_env
spread_in_turns = simple_spread.env


def pettingzoo_check(env):
    with warnings.catch_warnings():  # Its advice on style, such as how to name players.
        warnings.filterwarnings("ignore", category=UserWarning, module="pettingzoo")
        (api_test if isinstance(env, AECEnv) else parallel_api_test)(env, num_cycles=20)
