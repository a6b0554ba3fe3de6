"""References for the token embedding."""

from gradgate.oracle.ops import embedding
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.references.registry import Expected, added, reference


@reference({"ids": "_", "*": "_ S"})
def embedding_forward(ids: Array, table: Array) -> Expected:
    return {"out": embedding.embedding_forward(ids, table)}


@reference({"ids": "_", "*": "_ S"})
def embedding_backward(dy: Array, ids: Array, dtable: Array, accumulate: bool) -> Expected:
    return {"dtable": added(dtable, embedding.embedding_backward(dy, ids, len(dtable)), accumulate)}
