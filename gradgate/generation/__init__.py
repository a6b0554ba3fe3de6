"""Sampling text from a model, a token at a time."""

from gradgate.generation.context import context_for
from gradgate.generation.generator import Completion, Generator
from gradgate.generation.sampler import Sampler
from gradgate.generation.writer import Writer

__all__ = ["Completion", "Generator", "Sampler", "Writer", "context_for"]
