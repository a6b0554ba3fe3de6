"""Where each call stands in its step, and what the axes of its results mean.

An op's file names those axes in `AXIS_NAMES`, under patterns of its results' names. The first that
fits counts, and stacks and qkv count as their parts. Besides plain names there are: "tokens",
the rows of the batch one after another; "heads", their channels one after another; and "a|b", an
axis whose first half is a and whose second is b.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import pairwise

import numpy as np

from gradgate.gpu.graph.program import Call, Program, flatten
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare import sampling
from gradgate.parity.compare.metric import Origin
from gradgate.parity.compare.position import Coordinates, Frame, Tokens, plain_names
from gradgate.parity.ops import AXIS_NAMES, REFERENCES


@dataclass(frozen=True)
class Location:
    """A call's place in its step. `rows` says which tokens its rows are, if they are any."""

    origin: Origin
    shapes: Mapping[str, tuple[int, ...]]
    rows: Coordinates | None
    tokens: Tokens | None

    def frame(self, name: str, labels: list[str], sample: sampling.Sample) -> Frame:
        """The coordinates of a result, or of a part of one, as `compare.sampling` took it."""
        result, _, part = name.partition("[")[0].partition(".")
        shape, geometry = self.shapes[result], sample.geometry
        kept = sample.indices(shape, labels)
        if labels[:1] == ["K"]:
            shape, kept = shape[1:], kept[1:]
        named = AXIS_NAMES[self.origin.op].items()
        meanings = next((x for key, x in named if fnmatchcase(result, key)), ())
        if len(meanings) != len(shape) or (self.origin.op == "matmul" and not self.rows):
            meanings = plain_names(shape)
        axes = [
            self._axis(meaning, length, numbers, geometry.N)
            for meaning, length, numbers in zip(meanings, shape, kept, strict=True)
        ]
        if part:
            axes[-1:] = _heads(part, shape[-1], kept[-1], geometry)
        thinned = any(numbers.size < length for numbers, length in zip(kept, shape, strict=True))
        tokens = None if result == "cache" else self.tokens
        return Frame(axes, tokens, thinned)

    def _axis(self, meaning: str, length: int, numbers: Array, N: int) -> Coordinates:
        if meaning == "tokens":
            if self.rows and self.rows["token"].size == length:
                return {name: x[numbers] for name, x in self.rows.items()}
            return {"row": numbers}
        if meaning == "heads":
            return {"head": numbers // N, "channel": numbers % N}
        if "|" in meaning:
            half, within = np.divmod(numbers, length // 2)
            inner = "heads" if meaning == "key|value" else "channel" if length > 2 else ""
            return {meaning: half, **self._axis(inner, length // 2, within, N)}
        return {meaning: numbers} if meaning else {}


def locations(program: Program, step: str) -> Iterator[Location]:
    """Each call's location. The program's tokens are read, so they must have been uploaded."""
    calls = program.calls
    arguments = [flatten(call.arguments) for call in calls]
    given = dict.fromkeys(x["positions"] for x in arguments if "positions" in x)
    batches = {positions: _batch(program, positions) for positions in given}
    rows, positions = next(iter(batches.values()), (None, None))
    head, unchecked = _head_rows(program, rows), dict[Tensor, str]()
    for index, (call, named) in enumerate(zip(calls, arguments, strict=True)):
        if "positions" in named:
            rows, positions = batches[named["positions"]]
        tensors = {n: x for n, x in (named | call.results).items() if isinstance(x, Tensor)}
        trusted = "; ".join(unchecked[x] for x in tensors.values() if x in unchecked)
        for name in REFERENCES[call.name].internal:
            if name in tensors:
                unchecked[tensors[name]] = f"{call.name}.{name} of call {index}"
        block = named["chunk"] if named.get("selected") or call.name.endswith("moba_select") else 0
        yield Location(
            Origin(call.name, index, call.phase, step, call.layer, trusted),
            {name: x.shape for name, x in tensors.items()},
            None if named.get("transpose_a") else head.get(call, rows),
            None if positions is None else Tokens(positions, block),
        )


def _batch(program: Program, tensor: Tensor) -> tuple[Coordinates, Array]:
    """Each row's batch and token, and the positions. A decoder's rows continue longer ones."""
    positions = program.runtime.download(tensor).reshape(tensor.shape[0], -1)
    batch, token = np.indices(positions.shape).reshape(2, -1)
    if any("slots" in flatten(call.arguments) for call in program.calls):
        token, positions = positions.ravel(), np.indices((len(positions), positions.max() + 1))[1]
    return {"batch": batch, "token": token}, positions


def _head_rows(program: Program, rows: Coordinates | None) -> dict[Call, Coordinates]:
    """The tokens of each call of the head, which may pick some, pad them and take slices."""
    calls = [call for call in program.calls if call.phase == "head"]
    if not rows or not calls:
        return {}
    found: dict[Call, Coordinates] = {}
    if calls[0].name == "embedding_forward":
        picked = program.runtime.download(calls[0].arguments["ids"])
        filler = np.diff(picked, prepend=-1) <= 0
        tokens = {name: np.where(filler, -1, x[picked]) for name, x in rows.items()}
        rows = found[calls[0]] = {"head row": np.arange(picked.size)} | tokens
    first, part = 0, rows
    for call, following in pairwise(calls):
        if following.name == "cross_entropy":  # so this matmul begins a slice
            height = following.arguments["targets"].size
            part, first = {name: x[first:][:height] for name, x in rows.items()}, first + height
            found[call] = part
        if following.name != "embedding_forward":  # which puts the gradient back in place
            found[following] = part
    return found


def _heads(
    part: str, width: int, numbers: Array, geometry: sampling.HeadLayout
) -> list[Coordinates]:
    """The two axes of q, k or v, given the columns that were kept of a row of qkv."""
    which = "qkv".index(part)
    first = geometry.heads_of(np.arange(width))[which][0, 0]
    heads = (geometry.heads_of(numbers)[which][:, 0] - first) // geometry.N
    name = "key/value head" if which and geometry.group > 1 else "head"
    return [{name: heads}, {"channel": np.arange(geometry.N)}]
