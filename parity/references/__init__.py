"""Temporary: these names have moved, and this file goes once their importers have followed."""
