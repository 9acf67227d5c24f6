"""What the recorder makes of one run of a model."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx


class Obstacle(NamedTuple):
    """Why a module's code cannot be a graph."""

    reason: str
    source: str = ""


@dataclass
class Recording:
    """Each node's `meta` holds its `path`, `source` and `callers`, and as they apply:

    - `shape`: one sample's, for a tensor that depends on the input;
    - `batch_first`: whether that tensor's first axis is the batch;
    - `has_effect`: it does more than return a result, so it is never dead code;
    - `layers`, `nonnegative`: for Python code that runs as it is, the paths of the weighted layers
      inside it, and whether its result had no negative value.
    """

    graph: fx.Graph = field(default_factory=fx.Graph)
    obstacles: dict[str, Obstacle] = field(default_factory=dict)  # by module path
    entered: set[str] = field(default_factory=set)  # the paths of the modules that ran
    assigners: set[str] = field(default_factory=set)  # and of those that set their attributes
    may_depend_on_batch: bool = False
