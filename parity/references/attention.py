"""Temporary: these names have moved, and this file goes once their importers have followed."""

from gradgate.parity.ops.attention import LONGEST_DENSE, attention_backward, attention_forward

__all__ = ["LONGEST_DENSE", "attention_backward", "attention_forward"]
