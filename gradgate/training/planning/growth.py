"""Growing a trained RWKV-7 into RWKV-X."""

from dataclasses import replace
from functools import partial

from gradgate.formats.weights import LazyWeights
from gradgate.models import Source
from gradgate.models.initialization import attention_vectors


def grown(source: Source, attention_blocks: int) -> Source:
    """Add attention blocks. Their matrices are copies, and their vectors start afresh."""
    config, origins = source.config.grown(attention_blocks)
    copies = LazyWeights({n: partial(source.weights.__getitem__, at) for n, at in origins.items()})
    weights = LazyWeights.joined(copies, attention_vectors(config))
    return replace(source, config=config, weights=weights, base=None, digest=None)
