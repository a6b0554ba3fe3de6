"""Where each call stands in its step, and what the axes of its results mean."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

import numpy as np

from gradgate.gpu.graph.program import Call, Program
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import ModelConfig
from gradgate.parity.compare import sampling
from gradgate.parity.compare.metric import Origin
from gradgate.parity.compare.position import Coordinates, Frame, Tokens, plain_names
from gradgate.parity.references import REFERENCES
from gradgate.parity.report.layers import layers_of_calls

# The first pattern that fits "op.result" names its axes; stacks and qkv count as their parts.
# Besides plain names there are: "tokens", the rows of the batch one after another; "heads", their
# channels one after another; and "a|b", an axis whose first half is a and whose second is b.
AXES = {
    **dict.fromkeys(
        ("wkv_*state", "*wkv_*.after", "*wkv_*.dbefore"),
        ("batch", "head", "value channel", "key channel"),
    ),
    **dict.fromkeys(("norm_*.after", "norm_*.dbefore"), ("batch", "channel")),
    "moba_select.out": ("batch", "token", "head", "choice"),
    "cache_append.cache": ("token", "key|value"),
    "rope_table.out": ("tokens", "cos|sin", "pair"),
    "embedding_backward.dtable": ("token id", "channel"),
    "cross_entropy.logits": ("tokens", "logit"),
    "cross_entropy.out": ("tokens", ""),
    "*swiglu_*.gate_up": ("tokens", "gate|up"),
    "adamw_update.*": ("segment", "element"),
    "norm_shift_backward.dvectors": ("channel",),
    "*.dvectors": ("heads",),
    "rotary_backward.dbias": ("heads",),
    "rotary_backward.d?_norm": ("channel",),
    "rms_norm_backward.dweight": ("channel",),
    **dict.fromkeys(("*wkv_*", "*attention*", "rotary_*"), ("tokens", "heads")),
    **dict.fromkeys(
        ("*matmul*", "*norm_*", "embedding_*", "activation_*", "swiglu_*"), ("tokens", "channel")
    ),
}


@dataclass(frozen=True)
class Site:
    """A call's place in its step. `rows` says which tokens its rows are, if they are any."""

    origin: Origin
    shapes: Mapping[str, tuple[int, ...]]
    rows: Coordinates | None
    tokens: Tokens | None
    sampled: bool

    def frame(self, name: str, labels: list[str], geometry: sampling.Geometry) -> Frame:
        """For a result or a part of one, as `parity.sampling` took and named it."""
        result, _, part = name.partition("[")[0].partition(".")
        shape = self.shapes[result]
        kept = sampling.kept(shape, labels if self.sampled else [], geometry)
        if labels[:1] == ["K"]:
            shape, kept = shape[1:], kept[1:]
        label = f"{self.origin.op}.{result}"
        meanings = next((x for pattern, x in AXES.items() if fnmatchcase(label, pattern)), ())
        if len(meanings) != len(shape) or (label == "matmul.out" and not self.rows):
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


def sites(program: Program, step: str, config: ModelConfig | None, sampled: bool) -> Iterator[Site]:
    """One for each call. It reads the program's tokens, so they must have been uploaded."""
    calls = program.calls
    layers = layers_of_calls(config, calls) if config else [""] * len(calls)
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
        block = named["chunk"] if named.get("selected") or call.name == "moba_select" else 0
        yield Site(
            Origin(call.name, index, call.phase, step, layers[index], trusted),
            {name: x.shape for name, x in tensors.items()},
            None if named.get("transpose_a") else head.get(call, rows),
            None if positions is None else Tokens(positions, block),
            sampled,
        )


def flatten(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a named tuple count as arguments."""
    flat: dict[str, Any] = {}
    for name, value in arguments.items():
        flat |= value._asdict() if isinstance(value, tuple) else {name: value}  # type: ignore[attr-defined]
    return flat


def _batch(program: Program, tensor: Tensor) -> tuple[Coordinates, Array]:
    """Each row's batch and token, and the positions. Generation continues one long row."""
    positions = program.runtime.download(tensor)
    batch, token = np.indices(positions.shape).reshape(2, -1)
    if any(call.name in ("cache_append", "cached_attention") for call in program.calls):
        token, positions = positions.ravel(), np.arange(positions.max() + 1)[None]
    return {"batch": batch, "token": token}, positions


def _head_rows(program: Program, rows: Coordinates | None) -> dict[Call, Coordinates]:
    """The head may pick the trained tokens, fill up with others, and take a slice at a time."""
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
        if following.name == "cross_entropy":  # so this product begins a slice
            height = following.arguments["targets"].size
            part, first = {name: x[first:][:height] for name, x in rows.items()}, first + height
            found[call] = part
        if following.name != "embedding_forward":  # which puts the gradient back in place
            found[following] = part
    return found


def _heads(part: str, width: int, numbers: Array, geometry: sampling.Geometry) -> list[Coordinates]:
    """The two axes of q, k or v, given the columns that were kept of a row of qkv."""
    which = "qkv".index(part)
    first = geometry.heads_of(np.arange(width))[which][0, 0]
    heads = (geometry.heads_of(numbers)[which][:, 0] - first) // geometry.N
    name = "key/value head" if which and geometry.group > 1 else "head"
    return [{name: heads}, {"channel": np.arange(geometry.N)}]
