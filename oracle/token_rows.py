"""Token rows: an adapter's own rows of the embedding and the head, in place of the frozen ones."""

from gradgate.oracle.spec.arrays import Weights
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.parameters import token_rows, trained_tokens


def with_token_rows(weights: Weights, config: ModelConfig) -> Weights:
    """-> the weights with those rows replaced. Their gradients are those rows of the matrices'."""
    replaced = dict(weights)
    for matrix, rows in token_rows(config).items():
        replaced[matrix] = weights[matrix].copy()
        replaced[matrix][trained_tokens(config)] = weights[rows]
    return replaced
