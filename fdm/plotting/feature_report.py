"""The report's table of a feature distance."""

from pathlib import Path

import numpy as np

from fdm.evaluation.features import NETWORKS, FeatureDistance, Name
from fdm.plotting.report import Report, Table
from fdm.plotting.sample_report import subset
from fdm.space.layout import Stack

REFERENCE = {"resnet18": 10000, "inception": 50000, "fid": 50000}


class FeatureScore:
    """Build it before sampling, so that missing weights cost no time."""

    def __init__(self, name: Name, weights: str | Path | None, train: Stack) -> None:
        weights = Path(weights) if weights else None
        count = min(len(train), REFERENCE[name])
        parts = (train[np.arange(k, min(k + 1000, count))] for k in range(0, count, 1000))
        self.name, self.distance = name, FeatureDistance(name, parts, weights)
        self.network = NETWORKS[name] + (f"; weights from {weights.name}" if weights else "")
        self.reference = f"masks at 64 x 64 of {count:,} training fields, upsampled by their series"

    def add(self, report: Report, samples: np.ndarray, held_out: Stack) -> None:
        unseen, standard = subset(held_out, len(samples)), self.name == "fid"
        # Fewer fields score worse, so the floor says nothing about a larger number of samples.
        counts = sorted({len(samples), len(unseen)}, reverse=True)
        found = {count: self.distance(samples[:count]) for count in counts}
        floor = self.distance(unseen)
        report.metrics["fid" if standard else f"{self.name}_distance"] = {
            "network": self.network,
            "reference": self.reference,
            "samples": len(samples),
            "distance": found[len(samples)],
            "floor_samples": len(unseen),
            "floor": floor,
            "distance_at_floor_samples": found[len(unseen)],
        }
        rows = [["fdm", f"{count:,}", f"{found[count]:.3f}"] for count in counts]
        rows.append(["floor (held-out fields)", f"{len(unseen):,}", f"{floor:.3f}"])
        title = "FID" if standard else f"Frechet distance of {self.name} features"
        explanation = f"Features: {self.network}. Reference: {self.reference}."
        report.tables.append(Table(title, explanation, ["", "count", "distance"], rows))
