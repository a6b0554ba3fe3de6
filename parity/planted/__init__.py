"""Bugs that are planted in the real sources, to show that the gate fails on each and names it."""

from gradgate.parity.planted.run import run_planted

__all__ = ["run_planted"]
