"""metrics.json, the figures, and one self-contained HTML page."""

import base64
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment
from matplotlib.figure import Figure

from fdm.io.files import claim, write_text
from fdm.plotting.figures import png, save

FIGURES = ("samples", "spectra", "moments", "cases", "profiles", "ranks")
SIGNATURE = b"font-variant-numeric: tabular-nums; display: block; overflow-x: auto"  # of every page


@dataclass
class Table:
    title: str
    explanation: str
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n  ".join([self.title, *lines])


@dataclass(repr=False)
class Report(Mapping):
    """The scores by name. It prints as text, and shows with its figures in a notebook."""

    metrics: dict
    findings: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    figures: list[tuple[str, str, Figure]] = field(default_factory=list)  # file name, caption
    title: str = "fdm"

    def __getitem__(self, name: str) -> Any:
        return self.metrics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.metrics)

    def __len__(self) -> int:
        return len(self.metrics)

    def __repr__(self) -> str:
        return "\n".join(map(str, [*self.tables, *self.findings]))

    def _repr_html_(self) -> str:
        return self._page([png(figure) for *_, figure in self.figures], whole=False)

    def _page(self, images: list[bytes], whole: bool) -> str:
        encoded = (base64.b64encode(image).decode() for image in images)
        pictures = zip((caption for _, caption, _ in self.figures), encoded, strict=True)
        source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
        page = Environment(autoescape=True).from_string(source)
        return page.render(report=self, pictures=pictures, whole=whole)

    def write(self, folder: str | Path) -> None:
        claim_folder(folder := Path(folder))
        images = []
        for name, _, figure in self.figures:
            save(figure, path := folder / f"{name}.png")
            images.append(path.read_bytes())
        write_text(folder / "report.html", self._page(images, whole=True))
        write_text(folder / "metrics.json", json.dumps(self.metrics, indent=2) + "\n")


def claim_folder(folder: Path) -> None:
    page = folder / "report.html"
    earlier = page.is_file() and SIGNATURE in page.read_bytes()
    claim(
        folder, ["report.html", "metrics.json", *(f"{one}.png" for one in FIGURES)], earlier=earlier
    )


def with_error(scores: dict, name: str) -> str:
    error = scores.get(f"{name}_error")
    return f"{scores[name]:.4g}" + ("" if error is None else f" +- {error:.2g}")
