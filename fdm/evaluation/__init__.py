"""Metrics and figures: arrays in, numbers or pictures out."""
