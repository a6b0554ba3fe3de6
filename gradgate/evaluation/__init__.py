"""Measuring a model: its loss on data, read as a run would, and its scores on standard tasks."""
