"""Sampling from a model, for many prompts at once."""

from gradgate.generation.generator import Generator, Stream
from gradgate.generation.reading import Completion

__all__ = ["Completion", "Generator", "Stream"]
