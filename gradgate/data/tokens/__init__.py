"""Tokenising texts and conversations on all cores, into a cache on the disk."""
