"""Splits a collection of images that came without a test split, and remembers how."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qcompile.data.base import TEST_SHARE, Data, Split, Subset
from qcompile.errors import QCompileError
from qcompile.ir import Array

log = logging.getLogger(__name__)

SEED = 0  # not the recipe's, so that a teacher or a starting run never saw this run's test images
FINGERPRINTED_BYTES, FINGERPRINT_DIGITS = 4096, 10


def split_off_test(data: Data, groups: Array | None = None) -> Data:
    """With a fifth of each group of `data.train` as the test split. No group is left empty."""
    whole = data.train
    if len(whole) < 2:
        raise QCompileError(f"{whole.paths[0]} is the only image; a data set needs more")
    if groups is None or len(np.unique(groups)) == len(groups):
        groups = np.zeros(len(whole), int)
    # Ranked by name, so that few images change sides when others are added or a class is renamed.
    ranks = np.array([_hash(f"{SEED}/{path.name}") for path in whole.paths])
    is_test = np.zeros(len(whole), bool)
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        count = min(len(members) - 1, max(1, round(TEST_SHARE * len(members))))
        is_test[members[np.argsort(ranks[members], kind="stable")[:count]]] = True
    train, test = (Subset(whole, np.flatnonzero(is_test == side)) for side in (False, True))
    return replace(data, train=train, test=test, unsplit=whole)


def split_metadata(data: Data) -> dict[str, Any]:
    """What a model keeps of a split made here: a fingerprint of each image that it learnt from."""
    if data.unsplit is None:
        return {}
    seen = set(data.unsplit.paths) - set(data.test.paths)
    fingerprints = "".join(sorted(map(_fingerprint, seen)))
    return {"split": {"seed": SEED, "test_share": TEST_SHARE, "trained_on": fingerprints}}


def unseen_by(metadata: Mapping[str, Any], data: Data) -> Split:
    """The test split; or, of images that came without one, all that the model did not train on."""
    if data.unsplit is None:
        return data.test
    joined, digits = metadata.get("split", {}).get("trained_on", ""), FINGERPRINT_DIGITS
    seen = {joined[start : start + digits] for start in range(0, len(joined), digits)}
    paths = data.unsplit.paths
    unseen = [n for n, path in enumerate(paths) if not seen or _fingerprint(path) not in seen]
    if not unseen:
        raise QCompileError("the model was trained on every one of these images")
    if len(unseen) < len(paths):
        log.info("scoring the %d of %d images that it did not train on", len(unseen), len(paths))
    return Subset(data.unsplit, np.array(unseen))


def warn_of_unused(images: Sequence[Path], reason: str) -> None:
    if images:
        log.warning("%d images, such as %s, are not used: %s", len(images), images[0], reason)


def _fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return _hash(
            f"{path.parent.name}/{path.name}/{path.stat().st_size}", file.read(FINGERPRINTED_BYTES)
        )


def _hash(text: str, contents: bytes = b"") -> str:
    return hashlib.sha256(os.fsencode(text) + contents).hexdigest()[:FINGERPRINT_DIGITS]
