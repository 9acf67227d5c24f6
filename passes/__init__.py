"""Passes: `training` edits the torch.fx graph, and `lowering` rewrites the typed IR."""

from qcompile.passes.manager import LoweringPass, Pass, PassError, arrange, run_passes

__all__ = ["LoweringPass", "Pass", "PassError", "arrange", "run_passes"]
