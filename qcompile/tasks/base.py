"""The `Task` that evaluation, training, `run` and `build` all ask, and how one is chosen."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from qcompile.codegen.interface import Interface
from qcompile.data import Data, Preprocess
from qcompile.data.images import read_image
from qcompile.errors import QCompileError, look_up
from qcompile.ir import Array, Graph

TASKS: dict[str, type["Task"]] = {}
DEFAULT_TASK = "classification"

Loss = Callable[[Any, Any], Any]
"""From a network's outputs and a batch's labels to one PyTorch scalar."""


@dataclass(frozen=True)
class ModelInfo:
    """What a task may know of a model, whether it is a graph or a build. Shapes are a sample's."""

    input_shapes: Sequence[tuple[int, ...]]
    output_shapes: Sequence[tuple[int, ...]]
    metadata: Mapping[str, Any]

    @classmethod
    def of(cls, model: Any) -> "ModelInfo":
        """From a graph, or a loaded build."""
        metadata = model.metadata if isinstance(model, Graph) else model.manifest["metadata"]
        return cls(model.input_shapes, model.output_shapes, metadata)

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes' names, if the model has them."""
        return tuple(self.metadata.get("classes") or ())


@dataclass(frozen=True)
class Request:
    """What `qcompile run` was asked to do with one photo, and the files to write."""

    photo: Path
    preprocess: Preprocess
    least_score: float
    out: Path | None = None
    drawing: Path | None = None


class Task(ABC):
    """A subclass registers itself under `name`. Only `loss` may import PyTorch."""

    name: ClassVar[str]
    """Matches `Data.task`, and is stored in a trained model's metadata."""
    labels: ClassVar[str]
    """What its data holds, for messages."""
    example_model: ClassVar[str]
    """A model that can do it, for messages."""
    least_classes: ClassVar[int] = 2
    result_suffixes: ClassVar[tuple[str, ...]] = ()
    """The kinds of file in which `report` can save a photo's result."""
    can_draw: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls

    def __init__(self, model: ModelInfo) -> None:
        self.model = model

    @classmethod
    def recognises(cls, model: ModelInfo) -> bool:
        """True if a model whose metadata names no task is plainly for this one."""
        return False

    @classmethod
    def accepts(cls, model: ModelInfo) -> bool:
        """True if the model's outputs could be read as this task's."""
        return cls.recognises(model)

    @property
    @abstractmethod
    def class_count(self) -> int:
        """How many classes the model tells apart."""

    @abstractmethod
    def loss(self, label_smoothing: float) -> Loss: ...

    @abstractmethod
    def tally(self, outputs: Sequence[Array], labels: Array) -> Any:
        """What `scores` needs to know of one batch. It may be pickled and sent to another rank."""

    @abstractmethod
    def scores(self, tallies: Sequence[Any]) -> dict[str, float]:
        """A whole split's metrics. The first is the headline, and higher is better."""

    def read_photo(self, path: Path, preprocess: Preprocess) -> Array:
        """A photo as one sample that is ready for the model."""
        shape, white_level = self.model.input_shapes[0], preprocess.white_level
        return preprocess(read_image(path, shape, preprocess.centre, None, white_level)[None])[0]

    def describe(self, outputs: Sequence[Array]) -> str:
        """One sample's outputs in a line."""
        return ", ".join(f"array of shape {output.shape}" for output in outputs)

    def report(self, outputs: Sequence[Array], request: Request) -> list[str]:
        """The lines to print for one photo. It also writes the files that were asked for."""
        return [self.describe(outputs)]

    def c_interface(self, common: Interface) -> Interface:
        """What the build's C API knows, given what it knows of every model."""
        return common

    def metadata_from(self, data: Data) -> dict[str, Any]:
        """What a model must remember of the data that trains it, besides the classes."""
        return {}

    def class_name(self, label: int) -> str:
        names = self.model.classes
        return names[label] if label < len(names) else str(label)


def task_of(model: ModelInfo) -> Task:
    """The task that the model is for, as far as it says."""
    return (_declared(model) or TASKS[DEFAULT_TASK])(model)


def task_for(model: ModelInfo, data: Data) -> Task:
    """The task that the data's labels are for. A model that cannot do it is refused."""
    wanted, declared = look_up("task", data.task, TASKS), _declared(model)
    if declared and declared is not wanted:
        raise QCompileError(
            f"the model is for {declared.name}, which needs {declared.labels}; "
            f"the data has {wanted.labels}"
        )
    if not (declared or wanted.accepts(model)):
        raise QCompileError(f"the data has {wanted.labels}, which need {wanted.example_model}")
    return wanted(model)


def _declared(model: ModelInfo) -> type[Task] | None:
    if "task" in model.metadata:
        return look_up("task", model.metadata["task"], TASKS)
    return next((task for task in TASKS.values() if task.recognises(model)), None)
