"""`rlcore list`."""

import itertools

from rlcore.experiments.cli.flags import Command
from rlcore.experiments.recipes import RECIPES


class ListCommand(Command):
    """`rlcore list`."""

    def main(self) -> None:
        width = max(map(len, RECIPES))
        for group, names in itertools.groupby(RECIPES, lambda name: RECIPES[name].group):
            print(group, *(f"  {n:<{width}}  {RECIPES[n].about}" for n in names), "", sep="\n")
        print("`rlcore run RECIPE --env ID` trains on another env, where the recipe allows that.")
        print("`rlcore run RECIPE --help` shows a recipe's settings.")
