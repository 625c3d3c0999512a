"""metrics.json, the figures, and one self-contained HTML page."""

import base64
import json
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment
from matplotlib.figure import Figure

from fdm.evaluation.figures import save
from fdm.resources import write_text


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


@dataclass
class Report:
    metrics: dict
    findings: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    figures: list[tuple[str, str, Figure]] = field(default_factory=list)  # file name, caption

    def write(self, folder: Path, title: str) -> None:
        pictures = []
        for name, caption, figure in self.figures:
            save(figure, path := folder / f"{name}.png")
            pictures.append((caption, base64.b64encode(path.read_bytes()).decode()))
        source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
        page = Environment(autoescape=True).from_string(source)
        write_text(folder / "report.html", page.render(title=title, report=self, pictures=pictures))
        write_text(folder / "metrics.json", json.dumps(self.metrics, indent=2) + "\n")


def with_error(scores: dict, name: str) -> str:
    error = scores.get(f"{name}_error")
    return f"{scores[name]:.4g}" + ("" if error is None else f" +- {error:.2g}")
