"""Draws the docs' pictures of runs that accuracy.py has finished."""

import json
from pathlib import Path

from qcompile.api.runs import Run
from qcompile.report import figures

IMAGES = Path(__file__).parents[1] / "docs" / "images"


def main() -> None:
    lines = Run(Path("runs/ebc/lenet300-0")).histograms_file.read_text().splitlines()
    pictures = {
        "ebc-histograms": figures.histograms(list(map(json.loads, lines))),
        "cibcnn-graphs": figures.channel_graphs(Run(Path("runs/cibcnn-mnist/cibcnn-0")).graph()),
    }
    for name, figure in pictures.items():
        assert figure
        figure.savefig(IMAGES / f"{name}.png", dpi=90, bbox_inches="tight")


if __name__ == "__main__":
    main()
