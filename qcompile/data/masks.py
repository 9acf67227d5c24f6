"""Images with masks: for each image, a file of the same name whose pixels are class numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from qcompile.common.files import read_lines
from qcompile.data import survey
from qcompile.data.base import IGNORED, Data, Reading, Split
from qcompile.data.images import Box, open_image, open_stored, to_pixels, upright_size
from qcompile.data.listing import ROLES, Role, clean_name, list_images, role_of, subfolders
from qcompile.data.splitting import split_off_test, warn_of_unused
from qcompile.errors import QCompileError
from qcompile.ir import Array

USUAL_IGNORED_LABEL = 255
MOST_CLASSES = 256  # what a mask of bytes can tell apart
LONGEST_SIDE = 512
MOST_ZOOM = 1.5

_MASK_WORDS = r"masks?|labels?|annot|annotations?|gt|seg|segmentations?"
_IMAGE_WORDS = r"images?|imgs?|photos?"


@dataclass(frozen=True)
class Masked:
    image: Path
    mask: Path


class MaskSplit(Split):
    """Whole images, stretched to `shape`. A label is [height, width], of classes or `IGNORED`."""

    def __init__(
        self,
        pairs: Sequence[Masked],
        shape: tuple[int, ...],
        labels_by_value: Array,
        white_level: int | None,
    ) -> None:
        self.pairs, self.shape, self.white_level = pairs, shape, white_level
        self.labels_by_value = labels_by_value
        self.paths = [pair.image for pair in pairs]

    def __len__(self) -> int:
        return len(self.pairs)

    def load(self, indices: Array, crop: np.random.Generator | None = None) -> tuple[Array, Array]:
        images, masks = zip(*(self._load(self.pairs[i], crop) for i in indices), strict=True)
        return np.stack(images), self.labels_by_value[np.stack(masks)]

    def flip(self, samples: Array, labels: Array, chosen: Array) -> None:
        super().flip(samples, labels, chosen)
        labels[chosen] = labels[chosen][..., ::-1]

    def _load(self, pair: Masked, crop: np.random.Generator | None) -> tuple[Array, Array]:
        mask = Image.fromarray(_read_mask(pair.mask))
        box = _random_box(mask.size, crop) if crop else None
        with open_image(pair.image, self.white_level) as image:
            pixels = to_pixels(image, self.shape, box)
        size = self.shape[2], self.shape[1]
        return pixels, np.asarray(mask.resize(size, Image.Resampling.NEAREST, box))


def recognises(path: Path) -> bool:
    return bool(_paired_folders(path))


def load(root: Path, reading: Reading) -> Data:
    folders = _paired_folders(root)
    splits = [_pair_files(*folders[role]) for role in (*ROLES, None) if role in folders]
    pairs = [pair for split in splits for pair in split]
    values = {value for pair in pairs for value in _checked_values(pair)}

    labels_by_value, ignored = np.arange(MOST_CLASSES), reading.ignore_label
    if ignored is None and values <= {0, 255}:  # an object in white on black
        labels_by_value[255] = 1
    else:
        ignored = USUAL_IGNORED_LABEL if ignored is None else ignored
        labels_by_value[ignored] = IGNORED
    count = int(labels_by_value[list(values)].max()) + 1
    if not count:
        raise QCompileError(f"every pixel of the masks in {root} has the ignored label {ignored}")

    images = [pair.image for pair in pairs]
    channels, *sides = reading.shape or (0, *_default_sides(images[: len(splits[0])]))
    shape = (channels or survey.count_channels(images), *sides)
    white_level = reading.white_level or survey.find_white_level(images)
    data = Data.of_files(
        [MaskSplit(split, shape, labels_by_value, white_level) for split in splits],
        _class_names(root, count, ignored),
        task="segmentation",
        white_level=white_level,
        ignore_label=ignored,
    )
    return data if splits[1:] else split_off_test(data)


def _paired_folders(root: Path) -> dict[Role | None, tuple[Path, Path]]:
    """Each split's folder of images and folder of masks; under None if there is no split."""
    found: dict[Role | None, tuple[Path, Path]] = {}
    for images, masks in _siblings(root):
        splits = [folder for folder in subfolders(images) if role_of(folder.name)]
        for split in splits:  # images/train beside masks/train
            if (masks / split.name).is_dir():
                found[role_of(split.name)] = split, masks / split.name
        if not splits:  # images beside masks, or train beside trainannot
            found[role_of(images.name)] = images, masks
    for split in subfolders(root):
        if (role := role_of(split.name)) and (pairs := _siblings(split)):
            found[role] = pairs[0]  # train/images beside train/masks
    return {role: pair for role, pair in found.items() if _holds_masks(*pair)}


def _siblings(parent: Path) -> list[tuple[Path, Path]]:
    """Pairs of folders whose names differ only in that one speaks of masks."""
    images, masks = {}, {}
    for folder in subfolders(parent):
        name = re.sub(r"[\W_]", "", folder.name.lower())
        if match := re.fullmatch(rf"(.*?)(?:{_MASK_WORDS})", name):
            masks[match[1]] = folder
        elif (rest := re.sub(rf"({_IMAGE_WORDS})$", "", name)) == "" or role_of(rest):
            images[rest] = folder
    return [(images[rest], masks[rest]) for rest in images if rest in masks]


def _holds_masks(images: Path, masks: Path) -> bool:
    """False for `labels/` of text files, as other tasks have."""
    return bool(list_images(masks) and list_images(images))


def _pair_files(image_folder: Path, mask_folder: Path) -> list[Masked]:
    def key(path: Path, folder: Path) -> str:
        return clean_name(path.relative_to(folder).with_suffix("").as_posix())

    masks = {key(path, mask_folder): path for path in list_images(mask_folder)}
    without_ending = {re.sub(rf"(?i)[-_.]({_MASK_WORDS}|L)$", "", k): v for k, v in masks.items()}
    pairs = []
    for image in list_images(image_folder):
        name = key(image, image_folder)
        if not (mask := masks.get(name) or without_ending.get(name)):
            raise QCompileError(f"{image} has no mask, such as {mask_folder / name}.png")
        pairs.append(Masked(image, mask))
    unused = set(masks.values()) - {pair.mask for pair in pairs}
    warn_of_unused(sorted(unused), "they are masks of no image")
    return pairs


def _read_mask(path: Path) -> Array:
    """Bytes [height, width]. A palette's indices are the classes, whatever its colours."""
    with open_stored(path) as stored:
        if stored.format == "JPEG":
            raise ValueError("JPEG blurs a mask's class numbers; save masks as PNG")
        mask = ImageOps.exif_transpose(stored)
        values = np.asarray(mask.convert("L") if mask.mode == "1" else mask)
        if mask.mode in ("LA", "RGBA") and np.ptp(values[..., -1]):
            raise ValueError("it is partly transparent; a mask's pixels must be class numbers")
        if values.ndim == 3:
            if mask.mode != "LA" and (values[..., :3] != values[..., :1]).any():
                raise ValueError("it is in colour; save masks as grey or palette PNGs of classes")
            values = values[..., 0]
        if values.dtype != np.uint8 and not np.isin(values, np.arange(MOST_CLASSES)).all():
            raise ValueError(f"a mask's pixels must be class numbers below {MOST_CLASSES}")
        return values.astype(np.uint8)


def _checked_values(pair: Masked) -> list[int]:
    """The values in a mask, which must be of its image's size."""
    mask, (width, height) = _read_mask(pair.mask), upright_size(pair.image)
    if mask.shape != (height, width):
        raise QCompileError(
            f"{pair.image} is {width}x{height} once upright, "
            f"but its mask is {mask.shape[1]}x{mask.shape[0]}"
        )
    return np.flatnonzero(Image.fromarray(mask).histogram()).tolist()


def _class_names(root: Path, count: int, ignored: int | None) -> list[str]:
    path = root / "classes.txt"
    if not path.is_file():
        return list(map(str, range(count)))
    names = list(map(clean_name, read_lines(path)))
    if len(names) < count:
        raise QCompileError(
            f"{path} names {len(names)} classes, but the masks hold the label {count - 1}; "
            f"name it, or if it means unlabelled, --set ignore_label={count - 1}"
        )
    return names[:-1] if ignored == len(names) - 1 else names


def _default_sides(images: Sequence[Path]) -> tuple[int, int]:
    size = np.median(list(survey.sample_sizes(images)), axis=0)
    width, height = np.maximum(1, (size * min(1, LONGEST_SIDE / size.max())).round())
    return int(height), int(width)


def _random_box(size: tuple[int, int], random: np.random.Generator) -> Box:
    share = MOST_ZOOM ** -random.random()
    left, top = (random.random() * (1 - share) * side for side in size)
    return left, top, min(size[0], left + share * size[0]), min(size[1], top + share * size[1])
