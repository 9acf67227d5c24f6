"""Training: recipes, the loop that drives methods' hooks, and runs on disk."""

from qcompile.training.job import train
from qcompile.training.loop import Loop
from qcompile.training.recipe import Recipe

__all__ = ["Loop", "Recipe", "train"]
