"""Reads version 1 of the tunings file, which held register tiles under Python class names."""

import re
from collections.abc import Sequence
from typing import Any

_KEY = re.compile(r"(\S+) (\w+)\*\d+ (\S+ \d+x(\d+)(?: stride \d+x(\d+))?.* to \S+) ?(\S*)")
_POPCOUNTS = {
    "WordPopcount": "popcount-words",
    "CarrySavePopcount": "popcount-pairs",
    "NibbleLookup": "popcount-nibbles",
    "BytePopcount": "popcount-bytes",
}
_WINOGRAD_PRODUCTS = {"WinogradDot": 6, "LongWinogradDot": 8}
_FAMILIES = {"": "direct", "Joined": "gapless", "Sparse": "sparse"}
# A class ran on whichever of these instructions the target had.
_INSTRUCTIONS = {
    "FloatDot": ["fma"],
    "ByteDot": ["vpdpbusd", "sdot"],
    "PairedByteDot": ["pmaddubsw"],
    "PairedShortDot": ["vpdpwssd", "pmaddwd"],
    "WideningDot": ["smlal", "mul32"],
}


def migrate(document: dict[str, Any], costly_ops: Sequence[str]) -> dict[str, list[dict[str, Any]]]:
    """The tunings as version 2 stores them."""
    tunings: dict[str, list[dict[str, Any]]] = {}
    for key, tile in document["tilings"].items():
        if not (parts := _KEY.fullmatch(key)):
            raise ValueError(f"{key!r} is not a workload")
        target, kind, geometry, columns, stride, later_ops = parts.groups()
        epilogue = re.split(r"\w*pool", later_ops)[0].split("+")  # a pool is now a step of its own
        workload = " ".join([target, geometry, *(op for op in costly_ops if op in epilogue)])
        taps = len(range(0, int(columns), int(stride or 1)))
        entries = tunings.setdefault(workload, [])
        entries += [{"kernel": name, "tile": tile} for name in _kernel_names(kind, taps)]
    return tunings


def _kernel_names(kind: str, taps: int) -> list[str]:
    if kind in _POPCOUNTS:
        return [_POPCOUNTS[kind]]
    if kind in _WINOGRAD_PRODUCTS:
        return [f"winograd-1x{_WINOGRAD_PRODUCTS[kind] + 1 - taps}/fma"]
    if kind == "Depthwise":
        return [f"depthwise/{name}" for names in _INSTRUCTIONS.values() for name in names]
    prefix = next(prefix for prefix in reversed(_FAMILIES) if kind.startswith(prefix))
    return [f"{_FAMILIES[prefix]}/{name}" for name in _INSTRUCTIONS[kind.removeprefix(prefix)]]
