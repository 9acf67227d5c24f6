"""Everything that decides a training run."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from qcompile.data.base import Augmentation
from qcompile.errors import QCompileError, unknown_name

_OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | None) else [value])
Count = Annotated[int, Field(ge=0)]
PositiveCount = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Sides = Annotated[list[Annotated[int, Field(ge=1, le=8192)]], Field(min_length=1, max_length=2)]
Share = Annotated[float, Field(ge=0, le=1)]


class Recipe(BaseModel):
    """The settings of a training run. The manual's page on training describes each."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    model: str = "cnn"
    method: Annotated[list[str], _OneOrMore] = ["xnor"]
    skip: Annotated[list[str] | None, _OneOrMore] = None
    passes: Annotated[list[str], _OneOrMore] = []
    init: str | None = None
    seed: Count = 0

    data: str = "digits"
    image_size: Annotated[Sides | None, _OneOrMore] = None
    mean: Annotated[list[float] | None, _OneOrMore] = None
    std: Annotated[list[Positive] | None, _OneOrMore] = None
    augment: Annotated[list[Augmentation] | None, _OneOrMore] = None
    ignore_label: Annotated[int, Field(ge=0, le=255)] | None = None
    validation: Annotated[float, Field(ge=0)] = 0
    keep_best: bool = False
    test: bool = True

    epochs: Count | None = None
    steps: Count | None = None
    batch_size: PositiveCount = 128
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    lr: Positive = 3e-3
    momentum: Share = 0.9
    weight_decay: Annotated[float, Field(ge=0)] = 0
    label_smoothing: Share = 0
    schedule: Literal["cosine", "step", "constant"] = "cosine"
    warmup_steps: Count = 0
    decay_every: PositiveCount = 30_000
    decay_factor: Share = 0.2

    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    workers: Count = 0
    checkpoint_minutes: Positive = 10

    @property
    def only_calibrates(self) -> bool:
        return 0 in (self.epochs, self.steps)

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> "Recipe":
        """The recipe from settings, of which later ones override earlier ones."""
        settings: dict[str, Any] = {}
        for layer in layers:
            if "epochs" in layer or "steps" in layer:  # two ways to say one thing
                settings |= {"epochs": None, "steps": None}
            settings |= layer
        for key in settings.keys() - cls.model_fields.keys():
            raise unknown_name("recipe key", key, cls.model_fields)
        try:
            recipe = cls.model_validate(settings)
        except ValidationError as error:
            first = error.errors()[0]
            key = str(first["loc"][0])
            raise QCompileError(
                f"recipe key {key}={settings[key]!r}: {first['msg'].lower()}"
            ) from None
        if recipe.epochs is not None and recipe.steps is not None:
            raise QCompileError("a recipe sets epochs or steps, not both")
        return recipe


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise QCompileError(f"cannot read the recipe {path}: save it as UTF-8") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise QCompileError(f"cannot read the recipe {path}: {error}") from error


def parse_setting(text: str) -> dict[str, Any]:
    """`KEY=VALUE`, where the value is TOML or else plain text."""
    key, equals, value = map(str.strip, text.partition("="))
    if not equals:
        raise QCompileError(f"expected KEY=VALUE, got {text!r}")
    try:
        return {key: tomllib.loads(f"value = {value}")["value"]}
    except tomllib.TOMLDecodeError:
        return {key: value}
