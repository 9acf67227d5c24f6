"""Divides the layers' weights, inputs and accumulators among the methods."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from qcompile.errors import QCompileError, unknown_name
from qcompile.frontend.torch.network import lineage
from qcompile.methods.base import Claims, Method, Site

OUTER = "@outer"
"""In a list of globs, the layers that stay in float by default."""


def assign_claims(
    methods: Sequence[Method], layers: list[str], outer: list[str], skip: Sequence[str] | None
) -> list[Claims]:
    """Each method's claims.

    A method with `layers=` gets those layers, and the methods without it get the rest. Of two
    globs that match a layer, the one that matches fewer wins. No method gets a layer in `skip`.
    """
    skipped = set(select(skip or (), layers, outer))
    if skip is None and not any(method.quantizes_outer_layers for method in methods):
        by_default = set(layers) - set(outer)
    else:
        by_default = set(layers)
    named = _named_layers(methods, layers, outer)
    by_default = by_default.difference(*named.values())

    holders: dict[tuple[str, Site], Method] = {}
    for method in sorted(methods, key=lambda method: method.yields_sites):
        spared = set(layers[-1:]) if method.spares_last_layer() and skip is None else set()
        wanted = (named[method] if method.globs() else by_default - spared) - skipped
        for site in method.sites():
            for path in filter(wanted.__contains__, layers):
                holder = holders.setdefault((path, site), method)
                if holder is not method and holder.yields_sites == method.yields_sites:
                    raise QCompileError(
                        f"methods {holder.name} and {method.name} both claim the {site} of "
                        f"{path!r}; give one of them layers=GLOB"
                    )
    claims = [
        {
            site: tuple(path for path in layers if holders.get((path, site)) is method)
            for site in method.sites()
        }
        for method in methods
    ]
    for method, claim in zip(methods, claims, strict=True):
        if claim and not any(claim.values()):
            raise _nothing_left(method, {holder.name for holder in holders.values()})
    return list(claims)


def _named_layers(
    methods: Sequence[Method], layers: list[str], outer: list[str]
) -> dict[Method, set[str]]:
    """For each method, the layers that it names and that no rival names more narrowly."""
    breadths: dict[Method, dict[str, int]] = {method: {} for method in methods}
    for method in methods:
        matches = (select([glob], layers, outer) for glob in method.globs())
        for paths in sorted(matches, key=len, reverse=True):
            breadths[method] |= dict.fromkeys(paths, len(paths))

    def is_beaten(method: Method, path: str) -> bool:
        sites, breadth = set(method.sites()), breadths[method][path]
        # A method without sites, such as `float`, keeps every other method away.
        rivals = (m for m in methods if not (sites and m.sites()) or sites & set(m.sites()))
        return any(breadths[rival].get(path, breadth) < breadth for rival in rivals)

    return {m: {path for path in breadths[m] if not is_beaten(m, path)} for m in methods}


def select(globs: Iterable[str], paths: Sequence[str], outer: Sequence[str] = ()) -> list[str]:
    """The paths that match a glob, or lie inside a module that does."""
    chosen: set[str] = set()
    for glob in globs:
        matches = [path for path in paths if any(fnmatchcase(p, glob) for p in lineage(path))]
        if glob == OUTER:
            matches = list(outer)
        elif not matches:
            raise unknown_name("layer", glob, {p for path in paths for p in lineage(path)})
        chosen.update(matches)
    return [path for path in paths if path in chosen]


def _nothing_left(method: Method, others: set[str]) -> QCompileError:
    taken = f"is claimed by {' or '.join(sorted(others))} or " if others else ""
    return QCompileError(
        f"method {method.name} has no layer to quantize: each {taken}stays in float, as the first "
        f"and last do by default; {method.name}:layers={OUTER} takes those"
    )
