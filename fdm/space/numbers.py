"""Conditions that are numbers or labels, (case, column), as the features that a network gets."""

import warnings

import numpy as np
import torch
from torch import Tensor

from fdm.errors import require

MAX_LABELS, MIN_MEMBERS = 64, 4
DECADES = 30.0  # positive numbers that span this ratio are taken by their logarithm


def describe_column(x: np.ndarray, name: str, words: list[str] | None) -> dict:
    """Consecutive whole numbers are labels, as months and classes are. `words` name them."""
    distinct, counts = np.unique(x, return_counts=True)
    low, high = float(distinct[0]), float(distinct[-1])
    found = {"name": name, "low": low, "high": high}
    counted = np.all(distinct % 1 == 0) and high - low < min(MAX_LABELS, 1.5 * len(distinct))
    if words or (counted and len(distinct) > 1 and np.median(counts) >= MIN_MEMBERS):
        require(len(distinct) <= MAX_LABELS, f"{name} has over {MAX_LABELS} labels")
        return found | {"labels": distinct.tolist()}
    log = low > 0 and high > DECADES * low
    x = np.log(x) if log else x
    return found | {"log": log, "mean": float(x.mean()), "deviation": float(x.std()) or 1.0}


def feature_count(columns: list[dict]) -> int:
    return sum(len(column.get("labels", "1")) for column in columns)


def features(columns: list[dict], conditions: Tensor) -> Tensor:
    found = []
    for column, x in zip(columns, conditions.flatten(1).double().T, strict=True):
        if "labels" in column:
            found.append((x[:, None] == x.new_tensor(column["labels"])).double())
        else:
            x = x.log() if column["log"] else x
            found.append(((x - column["mean"]) / column["deviation"])[:, None])
    return torch.cat(found, 1).float()


def unknown(columns: list[dict], conditions: Tensor) -> np.ndarray:
    """Which cases have a label that training had not."""
    pairs = zip(columns, conditions.flatten(1).T.numpy(force=True), strict=True)
    return np.any([~np.isin(x, column.get("labels", x)) for column, x in pairs], 0)


def check(columns: list[dict], conditions: Tensor) -> None:
    for column, x in zip(columns, conditions.flatten(1).T.numpy(force=True), strict=True):
        name, low, high = column["name"], column["low"], column["high"]
        labels = column.get("labels")
        odd = x[~np.isin(x, labels)] if labels else x[(x < low) | (x > high)]
        for value in odd[:1]:
            known = ", ".join(f"{one:g}" for one in labels or ()) or f"{low:g} to {high:g}"
            text = f"the condition {name} is {value:g}, and training had {known}"
            require(not labels and (value > 0 or not column["log"]), text)
            warnings.warn(text, stacklevel=2)
