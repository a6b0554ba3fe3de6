"""Small models with every weight random, and a small tokenizer."""

import json

import numpy as np

from oracle.spec.config import LowRank, RwkvConfig
from oracle.spec.parameters import parameter_table

RWKV7 = RwkvConfig(256, 64, 48, LowRank(8, 12, 16, 20), rwkv_blocks=2)
RWKVX = RwkvConfig(256, 64, 48, LowRank(8, 12, 16, 20), rwkv_blocks=2, attention_blocks=1)
VERSE = "the cat sat on the mat\n" * 60


def random_weights(config):
    rng = np.random.default_rng(0)
    table = parameter_table(config)
    return {name: rng.normal(0, 0.3, p.shape).astype(np.float32) for name, p in table.items()}


def write_tokenizer(path, words, **extra):
    """A tokenizer.json whose tokens are these words, numbered in order."""
    vocabulary = {word: number for number, word in enumerate(words)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    definition = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    path.write_text(json.dumps(definition | extra))
    return path
