"""The docs' tables of what sweep.py and onnx_models.py recorded."""

from collections import Counter

from records import markdown, read_record

OUTCOMES = ("matches", "within rounding", "refused", "raw exception", "wrong")


def sweep() -> str:
    counts: dict[str, Counter[str]] = {}
    for name, result in sorted(read_record("sweep").items()):
        counts.setdefault(name.partition("/")[0], Counter())[result["outcome"]] += 1
    rows = ([library, x.total(), *(x[key] for key in OUTCOMES)] for library, x in counts.items())
    return markdown(["", "models", *OUTCOMES], rows)


def onnx_models() -> str:
    def timed(figures: dict[str, float], key: str) -> str:
        if key not in figures:
            return ""
        return f"{figures[key]:.3g} ({figures[f'peer_{key}'] / figures[key]:.2f})"

    rows = (
        [
            name,
            f"{x['error']:.0e}",
            timed(x, "ms"),
            timed(x, "int8_ms"),
            f"{x['library_bytes'] / 1e3:,.0f}",
        ]
        for name, x in read_record("onnx-models").items()
    )
    return markdown(["", "largest error", "ms as it is", "ms at 8 bits", "library, KB"], rows)
