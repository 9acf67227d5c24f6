"""What the recipes of older runs must say today, to mean what they meant then."""

from collections.abc import Sequence

_AS_IN_VERSION_1 = {
    **dict.fromkeys(("dorefa", "qil", "int8"), "rescale=false"),
    "aux": "stem=false",
    "proxquant": "everything=true",
}


def with_version_1_options(methods: Sequence[str]) -> list[str]:
    """The methods of a run of version 1, with the options whose defaults have changed since."""

    def upgraded(spec: str) -> str:
        name, _, options = spec.strip().partition(":")
        if not (added := _AS_IN_VERSION_1.get(name)):
            return spec
        return f"{name}:{options},{added}" if options else f"{name}:{added}"

    return list(map(upgraded, methods))
