"""Checks of a real step, on the run's own weights and data."""
