"""Measure what each way of scaling FP8 does to a real model's loss and gradients, on the oracle.

    python -m scripts.fp8_scaling HuggingFaceTB/SmolLM2-135M-Instruct book.txt report.json

It takes the text's first ROWS rows of T tokens, and the gradients of the first row.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from gradgate.models import read_source
from gradgate.oracle.model import dense_weights, loss_and_grads, model_logprobs
from gradgate.oracle.ops.hooks import substituted
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import Batch, Totals
from gradgate.oracle.spec.fp8 import E4M3, LARGEST, LEAST_AMAX
from gradgate.parity.spec.fp8 import Fp8Rounding, in_blocks, in_tiles
from gradgate.tokenization.tokenizer import tokenizer_for

ROWS, T = 8, 512


def scaled_along(axis: int | None, x: Array) -> Array:
    scale = np.abs(x).max(axis=axis, keepdims=True, initial=LEAST_AMAX) / LARGEST
    rounded: Array = (x / scale).astype(E4M3).astype(x.dtype) * scale
    return rounded


by_tensor: Callable[[Array], Array] = partial(scaled_along, None)
by_row: Callable[[Array], Array] = partial(scaled_along, -1)

SCALINGS = {
    "each tensor": Fp8Rounding(by_tensor, by_tensor),
    "each row": Fp8Rounding(by_row, by_row),
    "each tile": Fp8Rounding(in_tiles, in_tiles),
    "blocks and tiles": Fp8Rounding(in_blocks, in_tiles),
    "blocks and tiles, with the logits": Fp8Rounding(in_blocks, in_tiles, logits=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "text", "report"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    source = read_source(arguments.model)
    config, tokenizer = source.config, tokenizer_for(source, None)
    weights = dense_weights(config, source.weights, np.float32)
    ids = tokenizer.encode(Path(arguments.text).read_text("utf-8")[: 16 * ROWS * T])
    rows = np.reshape(ids[: ROWS * (T + 1)], (ROWS, 1, T + 1))
    batches = [Batch.of(config.vocab_size, row[:, :-1], row[:, 1:]) for row in rows]

    def measure() -> tuple[Array, dict[str, Array]]:
        logprobs = np.concatenate([model_logprobs(batch, weights, config) for batch in batches])
        shares = Totals.of(batches[:1]).loss_scales(l2wrap=False)
        grads = loss_and_grads(batches[0], weights, config, shares)[1]
        return logprobs, {name: x for name, x in grads.items() if x.ndim == 2}

    (exact, exact_grads), report = measure(), {}
    for name, rounding in SCALINGS.items():
        with substituted(rounding.substitutes()):
            logprobs, grads = measure()
        errors = [np.linalg.norm(grads[n] - x) / np.linalg.norm(x) for n, x in exact_grads.items()]
        report[name] = {
            "loss": float(-logprobs.mean()),
            "logprob_error": float(np.sqrt(np.mean((logprobs - exact) ** 2))),
            "gradient_error": float(np.median(errors)),
        }
        print(name, report[name], flush=True)
    whole = {"model": arguments.model, "loss": float(-exact.mean()), "scalings": report}
    Path(arguments.report).write_text(json.dumps(whole, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main()
