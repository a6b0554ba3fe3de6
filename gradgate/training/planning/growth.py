"""Growing a trained RWKV-7 into RWKV-X."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

from gradgate.formats.weights import LazyWeights
from gradgate.models import Source
from gradgate.models.initialization import attention_vectors
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import RwkvConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.parameters import parameter_table

CHUNK, TOP_K = 2048, 2  # as in most of RWKV-X's scripts


def grown(source: Source, attention_blocks: int) -> Source:
    """Add attention blocks. As in RWKV-X, each copies the six matrices of the block before it."""
    old = source.config
    if not isinstance(old, RwkvConfig) or old.attention_blocks:
        raise GradgateError("--add-attention grows RWKV-7, but this model has attention already.")
    if not old.trains_base:
        raise GradgateError(
            "--add-attention grows a plain model, without an adapter, a state or --quantize."
        )
    if attention_blocks < 1 or old.rwkv_blocks % attention_blocks:
        even = [n for n in range(1, old.rwkv_blocks + 1) if old.rwkv_blocks % n == 0]
        raise GradgateError(
            f"--add-attention must divide the model's {old.rwkv_blocks} blocks evenly, so be one "
            f"of {', '.join(map(str, even))}, not {attention_blocks}."
        )

    config = replace(old, attention_blocks=attention_blocks, chunk=CHUNK, top_k=TOP_K)
    origins = {config.prefix + name: name for name in parameter_table(old)}
    vectors: dict[str, Array] = {}
    for earlier, block in pairwise(config.blocks):
        if block.kind == "attention":
            matrices = (f"{path}.weight" for path in config.projections.values())
            origins |= {block.prefix + name: origins[earlier.prefix + name] for name in matrices}
            vectors |= {block.prefix + n: x for n, x in attention_vectors(block, config).items()}
    copies = LazyWeights({n: partial(source.weights.__getitem__, at) for n, at in origins.items()})
    weights = LazyWeights.joined(copies, vectors)
    return replace(source, config=config, weights=weights, base=None, digest=None)
