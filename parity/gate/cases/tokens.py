"""Temporary: these names have moved, and this file goes once their importers have followed."""

from gradgate.parity.gate.cases.ops import Runnable
from gradgate.parity.ops import gated_wkv


class GatesCase(Runnable, gated_wkv.GatesCase):
    pass
