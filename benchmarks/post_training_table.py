"""The docs' table of what post_training.py recorded."""

from typing import Any

from records import MISSING, markdown, read_record

HEADINGS = ("model", "setting", "points lost", "estimate", "same answer", "MB", "ms", "CPU seconds")


def table() -> str:
    def cell(figures: dict[str, Any], key: str, form: str, unit: float = 1) -> str:
        return format(figures[key] / unit, form) if key in figures else ""

    rows = []
    record = read_record("post-training")
    for name in sorted(record, key=lambda name: (name.split()[0], "--" in name, name)):
        model, _, setting = name.partition(" ")
        figures = record[name]
        rows.append(
            [
                model.partition(".")[0],
                f"`{setting}`" if setting.startswith("--") else setting,
                cell(figures, "drop", ".1f") or MISSING,
                cell(figures, "estimated_drop", ".1f"),
                cell(figures, "same", ".1%"),
                cell(figures, "bytes", ".1f", 1e6),
                cell(figures, "ms", ".2f") or MISSING,
                cell(figures, "cpu_seconds", ".0f"),
            ]
        )
    return markdown(HEADINGS, rows)
