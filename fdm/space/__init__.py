"""A user's fields to whitened coefficients and back: layout, units and statistics."""
