"""The data that a recipe trains on, and how its pixels are normalised."""

from qcompile.data import Data, Preprocess, labels_whole_images, load_data
from qcompile.errors import QCompileError
from qcompile.training.initial import Initial
from qcompile.training.recipe import Recipe


def load_training_data(recipe: Recipe, initial: Initial | None) -> Data:
    """Images take the recipe's size, or else that of the starting weights."""
    shape: tuple[int, ...] | None = None
    centre = None
    if recipe.image_size:
        channels = initial.shape[0] if initial and initial.shape else 0
        shape = (channels, recipe.image_size[0], recipe.image_size[-1])
    elif initial and initial.shape and (initial.is_run or labels_whole_images(recipe.data)):
        shape = initial.shape if len(initial.shape) == 3 else None
        centre = initial.preprocess.centre if initial.preprocess else None
    data = load_data(recipe.data, shape, centre, ignore_label=recipe.ignore_label)

    if recipe.image_size and shape and data.train.shape[1:] != shape[1:]:
        raise QCompileError(
            f"image_size resizes image files only; {recipe.data} is {data.train.shape}"
        )
    if recipe.ignore_label not in (None, data.ignore_label):
        raise QCompileError(f"ignore_label is for masks, and {recipe.data} has none")
    if recipe.validation:
        data = data.holding_out(recipe.validation)
    if recipe.keep_best and not data.validation:
        raise QCompileError(
            "keep_best needs a validation split; set validation to a share or count"
        )
    return data


def choose_preprocess(recipe: Recipe, data: Data, initial: Initial | None) -> Preprocess | None:
    """None for floats that were made ready elsewhere, by steps that cannot be known here."""
    if not data.is_pixels:
        is_given = recipe.mean or recipe.std
        return Preprocess().with_statistics(recipe.mean, recipe.std) if is_given else None
    inherited = initial.preprocess if initial else None
    is_known = inherited or recipe.mean or recipe.std
    if initial and initial.is_run and recipe.only_calibrates and not is_known:
        raise QCompileError(
            f"{initial.source} was trained on ready floats; say how pixels become those, "
            "with --set mean=... --set std=..."
        )
    if inherited is None or len(inherited.mean) not in (1, data.train.shape[0]):
        inherited = Preprocess.measure(data)
    preprocess = Preprocess(
        inherited.mean,
        inherited.std,
        data.centre,
        floats_are_ready=True,
        white_level=data.white_level,
    ).with_statistics(recipe.mean, recipe.std)
    preprocess.check_suits_pixels()
    return preprocess
