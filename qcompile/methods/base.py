"""The base classes of training methods, and what their hooks are given."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Protocol, Self, dataclass_transform, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError
from torch import Tensor, nn, optim

from qcompile.errors import QCompileError
from qcompile.frontend.torch.network import Network
from qcompile.passes import Pass, run_passes
from qcompile.passes.training import BypassRectifiers, InsertQuantizers
from qcompile.quantizers import ActivationQuantizer, QuantizedLayer, WeightQuantizer

Site = Literal["weight", "input", "accumulator"]
Claims = Mapping[Site, tuple[str, ...]]
"""For each part of a layer that a method quantizes, the paths of the layers that it was given."""

Closure = Callable[[], Tensor]
"""Clears the gradients, computes the batch's whole loss, backpropagates, and returns the loss."""

UpdateRule = Callable[[optim.Optimizer, Closure], Tensor]


class Training(Protocol):
    """The training loop, as a method's hooks see it."""

    net: Network
    optimizer: optim.Optimizer
    step: int  # the number of steps already taken
    steps: int
    steps_per_epoch: int

    @property
    def samples(self) -> int:
        """The number of samples in an epoch, over all ranks."""
        ...

    def task_loss(self, outputs: Any, targets: Any) -> Tensor: ...

    def sample(self, count: int) -> Iterator[tuple[Tensor, Any]]:
        """Up to `count` random training batches."""
        ...

    def load_network(self, run: str | None) -> nn.Module:
        """The trained network of another run; by default, of the one that this starts from."""
        ...


@dataclass_transform(eq_default=False, kw_only_default=True)
class Method(nn.Module):
    """Edits the network through training passes, and takes part in training through hooks.

    A subclass is a dataclass whose fields are its options. Its buffers and submodules are saved
    in checkpoints.
    """

    name: ClassVar[str]
    quantizes_outer_layers: ClassVar[bool] = False
    """True if the first and last layers are quantized too, unless `skip` says otherwise."""
    yields_sites: ClassVar[bool] = False
    """True if another method that claims the same site of a layer takes precedence."""

    needs_loop: ClassVar[bool] = False
    """True if the method only works when a `Loop` calls its hooks."""

    default_base: ClassVar[str | None] = None
    """The method that `prepare` adds if no other one quantizes the weights."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(cls, eq=False, repr=False, kw_only=True)
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()

    def __new__(cls, *args: Any, **options: Any) -> Self:
        method = super().__new__(cls)
        nn.Module.__init__(method)  # the dataclass's __init__ does not call it
        return method

    def __post_init__(self) -> None:
        hints = get_type_hints(type(self), include_extras=True)
        config = ConfigDict(arbitrary_types_allowed=True)
        for key, value in self.options().items():
            try:
                setattr(self, key, TypeAdapter(hints[key], config=config).validate_python(value))
            except ValidationError as error:
                problem = error.errors()[0]["msg"].lower()
                raise QCompileError(f"method {self.name}: {key}={value}: {problem}") from None

    def options(self) -> dict[str, Any]:
        instance: Any = self
        return {field.name: getattr(self, field.name) for field in fields(instance)}

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.options().items())

    def sites(self) -> tuple[Site, ...]:
        """The parts of a layer that the method changes. Two methods cannot share one."""
        return ()

    def globs(self) -> tuple[str, ...]:
        """Patterns of the layers to work on. If empty, every layer that is not skipped."""
        return ()

    def spares_last_layer(self) -> bool:
        """True if it leaves the last layer out, though `quantizes_outer_layers` is set."""
        return False

    def passes(self, claims: Claims) -> Sequence[Pass[Network]]:
        return ()

    def attach(self, net: Network, claims: Claims) -> None:
        """Edit the network. Override to set up state as well."""
        run_passes(net, self.passes(claims))

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Optimizer groups for parameters that need settings of their own."""
        return []

    def stage_starts(self, steps: int) -> Sequence[int]:
        """The steps, in a run of so many, at which the learning rate's schedule starts again."""
        return ()

    def update_rule(self) -> UpdateRule | None:
        """A replacement for the plain optimizer step. At most one method may have one."""
        return None

    def before_step(self, training: Training) -> None:
        pass

    def loss(
        self, training: Training, inputs: Tensor, outputs: Any, targets: Any
    ) -> Tensor | float:
        """A term to add to the task's loss."""
        return 0.0

    def after_step(self, training: Training) -> None:
        pass

    def after_epoch(self, training: Training) -> None:
        """Runs before validation."""

    def may_ship(self, training: Training) -> bool:
        """False while the network is not yet what was asked for, so `keep_best` passes over it."""
        return True

    def finalize(self, training: Training) -> None:
        """Runs once, after the last step and before freezing."""

    def metrics(self) -> dict[str, float]:
        """Figures to log after each epoch."""
        return {}


class QuantizingMethod(Method):
    """A method that puts quantizers on layers. Override one or both of the two factories."""

    layers: tuple[str, ...] = ()

    def weight_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer:
        raise NotImplementedError

    def input_quantizer(self, layer: QuantizedLayer) -> ActivationQuantizer:
        raise NotImplementedError

    def globs(self) -> tuple[str, ...]:
        return self.layers

    def sites(self) -> tuple[Site, ...]:
        def overridden(site: Site) -> bool:
            factory = f"{site}_quantizer"
            return getattr(type(self), factory) is not getattr(QuantizingMethod, factory)

        candidates: tuple[Site, ...] = ("weight", "input")
        return tuple(filter(overridden, candidates))

    def passes(self, claims: Claims) -> Sequence[Pass[Network]]:
        return (
            InsertQuantizers(claims.get("weight", ()), "weight", self.weight_quantizer),
            InsertQuantizers(claims.get("input", ()), "input", self.input_quantizer),
            BypassRectifiers(),
        )

    def attach(self, net: Network, claims: Claims) -> None:
        super().attach(net, claims)
        # A plain dict, so that the layers are not saved a second time as this module's children.
        self.claimed: dict[str, Any] = {
            path: net.get_submodule(path) for path in claims.get("weight", ())
        }


class Float(QuantizingMethod):
    """No quantization: the reference, or with `layers` an exception to another method."""
