"""Which tokens' rows of the embedding and the head a run trains beside its adapter.

A base model has rows for the markers of a chat template, but has never seen them. Such rows are
all but equal to each other, so no adapter on the layers can make the model choose one of them.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from gradgate.data.tokens.encoding import MARK_BITS, TRAINED
from gradgate.data.tokens.examples import Examples
from gradgate.formats.weights import LazyWeights
from gradgate.models import Source
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.parameters import token_rows, trained_tokens
from gradgate.tokenization.tokenizer import Tokenizer
from gradgate.training.batches.example_set import ExampleSet
from gradgate.training.planning.data_plan import RunData

# SmolLM2-135M's untrained rows have a cosine of 0.9999 with each other. Once it is tuned to chat,
# its end marker's has 0.991 with them.
TWIN_COSINE = 0.999
USUAL_SIZE = 0.02  # the root mean square of a head that the usual rates suit
_ROWS_AT_ONCE = 1 << 13


def with_rows_for(
    source: Source,
    tokenizer: Tokenizer,
    data: RunData,
    train_tokens: bool | None,
    earlier: Collection[int] | None = None,
) -> Source:
    """Add the token rows to train: by default the untrained ones, or a resumed run's `earlier`."""
    lora = source.config.lora
    if not lora or lora.saved_modules or train_tokens is False:
        return with_token_rows(source, ())
    if earlier is not None and train_tokens is None:
        return with_token_rows(source, [n for n in earlier if n < source.config.vocab_size])
    if not isinstance(data.training, ExampleSet):
        if train_tokens:
            raise GradgateError("--train-tokens is for examples, but the data is one stream.")
        return source
    held, targets = _added_tokens_in(data.training.examples, tokenizer)
    if train_tokens:
        return with_token_rows(source, held)

    # A model that does not stop where the template ends a reply has learnt none of its markers.
    own = {*tokenizer.stop_ids, *tokenizer.start_of_text}
    untrained, doubted = set[int](), targets
    if data.end_markers and own.isdisjoint(data.end_markers):
        untrained = held - own - tokenizer.ordinary
        doubted = (targets - untrained) | (held & tokenizer.ordinary)
    if doubted and source.digest:  # or it has no weights to ask
        untrained |= _with_twins(np.asarray(source.weights[source.config.head]), sorted(doubted))
    return with_token_rows(source, untrained)


def with_token_rows(source: Source, tokens: Collection[int]) -> Source:
    """The source with rows for these tokens in its adapter, which start as the model's own."""
    own, lora = trained_tokens(source.config), source.config.lora
    if not lora or lora.saved_modules or not (own or tokens):
        return source
    new, scale = sorted(set(tokens) - set(own)), _lr_scale(source)
    config = replace(source.config, lora=replace(lora, tokens=(*own, *new), token_lr_scale=scale))
    rows = {}
    for matrix, name in token_rows(config).items():
        earlier = [np.asarray(source.weights[name])] if own else []
        added = np.asarray(source.weights[matrix])[new].astype(np.float32)
        rows[name] = np.concatenate([*earlier, added])
    zeros = {name: np.zeros_like(value) for name, value in rows.items()}
    state = source.optimizer and source.optimizer.updated(zeros)
    weights = LazyWeights.joined(source.weights, rows)
    return replace(source, config=config, weights=weights, optimizer=state)


def _lr_scale(source: Source) -> float:
    """The factor on the learning rate of the head's rows.

    AdamW moves a weight by about the rate, whatever its size, so large rows need more of it.
    """
    head = np.asarray(source.weights[source.config.head])
    sample = head[:: -(-len(head) // _ROWS_AT_ONCE)].astype(np.float64)
    return float(max(round(np.sqrt(np.mean(sample**2)) / USUAL_SIZE), 1))


def _added_tokens_in(examples: Examples, tokenizer: Tokenizer) -> tuple[set[int], set[int]]:
    """The added tokens that the examples hold, and those among them that are targets."""
    seen = np.zeros(tokenizer.vocab_size << MARK_BITS, bool)
    for block in examples.marked.blocks():
        seen[block] = True
    marked, added = np.flatnonzero(seen), set(tokenizer.added.values())
    held, targets = marked >> MARK_BITS, marked[marked & TRAINED > 0] >> MARK_BITS
    return added & set(held.tolist()), added & set(targets.tolist())


def _with_twins(head: Array, tokens: Sequence[int]) -> set[int]:
    """Those of the tokens whose row of the head is zero, or is parallel to another row."""
    rows, twins = _unit(head[tokens]), np.zeros(len(tokens), int)
    for first in range(0, len(head), _ROWS_AT_ONCE):
        twins += np.sum(_unit(head[first : first + _ROWS_AT_ONCE]) @ rows.T > TWIN_COSINE, axis=0)
    return {token for token, count in zip(tokens, twins, strict=True) if count != 1}  # itself


def _unit(rows: Array) -> Array:
    rows = rows.astype(np.float32)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
