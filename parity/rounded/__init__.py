"""Temporary: these names have moved, and this file goes once their importers have followed."""

from gradgate.parity.spec.rounding import shifted_rounding

__all__ = ["shifted_rounding"]
