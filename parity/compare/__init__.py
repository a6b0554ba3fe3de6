"""Compares a tensor with the oracle's: the metric, its bounds, and where an error lies."""
