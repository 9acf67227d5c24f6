"""What the recipes of older runs must say today, to mean what they meant then."""

from collections.abc import Sequence

_GAINED_RESCALE = ("dorefa", "qil", "int8")


def with_version_1_scales(methods: Sequence[str]) -> list[str]:
    """In version 1 of a run, no method fitted its scales to the network that it started from."""

    def upgraded(spec: str) -> str:
        name, _, options = spec.strip().partition(":")
        if name not in _GAINED_RESCALE:
            return spec
        return f"{name}:{options},rescale=false" if options else f"{name}:rescale=false"

    return list(map(upgraded, methods))
