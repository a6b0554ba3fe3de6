"""Temporary: these names have moved, and this file goes once their importers have followed."""

from gradgate.gpu.sources import Edit
from gradgate.parity.spec.bug import Bug, Kind

__all__ = ["Bug", "Edit", "Kind"]
