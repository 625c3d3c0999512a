"""Posteriors without retraining. docs/posteriors.md has the method.

Everything here is whitened: b = G(x) + N(0, I), for the model's coefficients x. Vectors of values
are rows, in float64.
"""
