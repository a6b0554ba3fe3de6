"""Temporary: these names have moved, and this file goes once their importers have followed."""

from gradgate.parity.ops.wkv_rounded import ChunkedWkv

__all__ = ["ChunkedWkv"]
