"""Standard errors, and verdicts that more cases can settle but not overturn."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import t

CONFIDENCE = 0.99
UNDECIDED = "undecided"


def standard_error(values: ArrayLike, stride: int = 1) -> float:
    """Of the mean of a series in which values less than `stride` apart may be correlated.

    It is Newey and West's, and never below that of independent values.
    """
    x = np.asarray(values, float)
    x, count, stride = x - x.mean(), len(x), min(stride, len(x) // 2)
    shared = sum(2 * (1 - lag / stride) * x[lag:] @ x[:-lag] for lag in range(1, stride))
    return math.sqrt((x @ x + max(0, shared)) / count / (count - max(1, stride)))


def verdict(value: float, error: float, cases: int, low: float, high: float) -> str:
    """Is the true value surely "low" or "high" beside the range, or surely near it: "right"?

    Near is within twice the range, since a value at an edge is never surely on either side.
    """
    reach, slack = t.ppf((1 + CONFIDENCE) / 2, max(1, cases - 1)) * error, (high - low) / 2
    if value + reach < low or value - reach > high:
        return "low" if value < low else "high"
    near = low <= value <= high and low - slack <= value - reach and value + reach <= high + slack
    return "right" if near else UNDECIDED


def against(gain: float, error: float) -> str:
    """Of a score's gain over a baseline's."""
    if abs(gain) <= 2 * error:
        return "within two standard errors of"
    return "better than" if gain > 0 else "worse than"
