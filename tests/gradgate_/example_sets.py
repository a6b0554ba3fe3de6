"""Sets of examples made straight from token ids."""

import numpy as np

from gradgate.data.tokens.encoding import mark
from gradgate.data.tokens.examples import cut_examples
from gradgate.formats.long_array import LongArray
from gradgate.training.batches.example_set import ExampleSet
from gradgate.training.settings import Settings


def example(ids, first_trained=1):
    return mark(np.array(ids), np.arange(len(ids)) >= first_trained)


def example_set(examples, seq_len, **options):
    found = cut_examples(LongArray.of(np.concatenate(examples)), seq_len, "the data")
    return ExampleSet(found, 256, seq_len, **options)


def settings(**given):
    return Settings(**{"steps": 99, "batch_size": 1, "seq_len": 2048, "lr": 1} | given)
