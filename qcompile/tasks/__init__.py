"""What a model is for. Each task has its own loss, scores, output and C metadata.

Every module here is imported, so a new task is one file with a subclass of `Task`.
"""

import pkgutil
from importlib import import_module

from qcompile.tasks.base import ModelInfo, Task, task_for, task_of

__all__ = ["ModelInfo", "Task", "task_for", "task_of"]

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
