"""Properties that need no oracle: two runs of the kernels that must agree."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.attention import STAGE_TOKENS, Pattern, attention_backward, attention_forward
from gradgate.gpu.ops.moba import moba_select
from gradgate.gpu.ops.spans import CHUNK, SPANS
from gradgate.gpu.ops.wkv import WkvInputs, wkv_backward, wkv_forward
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import Tensor, ceil_div
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import IGNORED, Batch
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.layers import HEAD_SIZE
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.oracle.spec.parameters import token_rows, trainable_table, trained_tokens
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.compare.metric import LEAST_SCALE, compare_all, largest
from gradgate.parity.fuzz.configs import (
    LONGEST,
    any_config,
    batch_of,
    model_inputs,
    transformer_config,
    weights_of,
)
from gradgate.parity.fuzz.trial import Groups
from gradgate.parity.gate.cases import PRECISIONS
from gradgate.parity.samples import document_positions, spread
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Uploads

Tensors = dict[str, Array]


class Property(ABC):
    """A subject whose two runs must agree.

    If they add and round alike they are `exact`, and are compared in both precisions.
    Otherwise bfloat16 would hide too much, and only `strict` is compared.
    """

    exact = False
    bound = bounds.GATE

    @property
    def precisions(self) -> tuple[Precision, ...]:
        return PRECISIONS if self.exact else ("strict",)

    @abstractmethod
    def strategy(self, draw: Draw) -> Inputs: ...

    @abstractmethod
    def both(
        self, runtime: Runtime, precision: Precision, x: Inputs
    ) -> tuple[Tensors, Tensors]: ...

    def check(self, runtime: Runtime, precision: Precision, inputs: Inputs) -> Groups:
        got, expected = self.both(runtime, precision, inputs)
        sizes = {name: largest(x) for name, x in expected.items()}
        least = bounds.FAINTEST_RESULT * max(sizes.values()) or LEAST_SCALE
        scales = {name: max(size, least) for name, size in sizes.items()}
        bound = bounds.REGROUPED if self.exact else self.bound
        return {kinds.PROPERTY: compare_all(got, expected, bound, scales)}


class Unseen(Property):
    """The tokens that are `changed` leave the other tokens' logits and gradients as they were."""

    exact = True

    def strategy(self, draw: Draw) -> Inputs:
        config = any_config(draw)
        changed = self.changed(draw, 1 + draw.size(LONGEST, CHUNK, STAGE_TOKENS))
        return model_inputs(draw, config, *changed.shape) | {"changed": changed.astype(np.int32)}

    @abstractmethod
    def changed(self, draw: Draw, T: int) -> Array: ...

    def both(self, runtime: Runtime, precision: Precision, x: Inputs) -> tuple[Tensors, Tensors]:
        engine, changed = _engine(runtime, precision, x), x["changed"] != 0

        def seen(ids: Array) -> Tensors:
            targets = np.where(changed, IGNORED, x["targets"])
            batch = batch_of({**x, "input_ids": ids, "targets": targets})
            return {"logits": engine.logits(batch)[~changed]} | _stepped(engine, [batch])

        return seen((x["input_ids"] + changed) % x["config"].vocab_size), seen(x["input_ids"])


class Future(Unseen):
    def changed(self, draw: Draw, T: int) -> Array:
        return np.arange(T)[None] >= draw.size(T - 1, CHUNK, STAGE_TOKENS)


class OtherRows(Unseen):
    def changed(self, draw: Draw, T: int) -> Array:
        B = 1 + draw.size(2)
        return np.tile(np.arange(B)[:, None] != draw.size(B) - 1, T)


class Packing(Property):
    """A packed row equals its documents, each as a micro-batch of its own."""

    def strategy(self, draw: Draw) -> Inputs:
        config, T = any_config(draw), 1 + draw.size(LONGEST, CHUNK, STAGE_TOKENS)
        starts = sorted(draw.size(T - 1, CHUNK, STAGE_TOKENS) for _ in range(draw.size(3)))
        positions = document_positions(1, T, [starts]).astype(np.int32)
        return model_inputs(draw, config, 1, T) | {"positions": positions}

    def both(self, runtime: Runtime, precision: Precision, x: Inputs) -> tuple[Tensors, Tensors]:
        engine = _engine(runtime, precision, x)

        def run(batches: list[Batch]) -> Tensors:
            logits = np.concatenate([engine.logits(batch) for batch in batches], axis=1)
            return {"logits": logits} | _stepped(engine, batches)

        edges = pairwise([*np.flatnonzero(x["positions"][0] == 0), None])
        return run([batch_of(x)]), run([batch_of(x, np.s_[:, begin:end]) for begin, end in edges])


class MicroBatches(Property):
    def strategy(self, draw: Draw) -> Inputs:
        config, B = any_config(draw), 1 + draw.size(3)
        x = model_inputs(draw, config, B, draw.size(2 * CHUNK + 1, CHUNK))
        return x | {"first_rows": draw.size(B - 1), "l2wrap": draw.one_in(2)}

    def both(self, runtime: Runtime, precision: Precision, x: Inputs) -> tuple[Tensors, Tensors]:
        engine, cut = _engine(runtime, precision, x), x["first_rows"]
        parts = [batch_of(x, np.s_[:cut]), batch_of(x, np.s_[cut:])]
        return _stepped(engine, parts, x["l2wrap"]), _stepped(engine, [batch_of(x)], x["l2wrap"])


class ZeroAdapter(Property):
    """With every B zero the model is its base, and no gradient reaches an A."""

    def strategy(self, draw: Draw) -> Inputs:
        config = transformer_config(draw, adapted=True)
        x = model_inputs(draw, config, draw.size(2), draw.size(LONGEST, CHUNK, STAGE_TOKENS))
        x |= {rows: x[name][trained_tokens(config)] for name, rows in token_rows(config).items()}
        return x | {name: 0 * weight for name, weight in x.items() if "lora_B" in name}

    def both(self, runtime: Runtime, precision: Precision, x: Inputs) -> tuple[Tensors, Tensors]:
        adapted, batch = _engine(runtime, precision, x), batch_of(x)
        base = _engine(runtime, precision, {**x, "config": replace(x["config"], lora=None)})
        stepped, table = _stepped(adapted, [batch]), trainable_table(x["config"])
        zeros = {name: np.zeros(p.shape) for name, p in table.items() if "lora_A" in name}
        got = {"logits": adapted.logits(batch)} | {n: stepped[n] for n in ("loss", *zeros)}
        return got, {"logits": base.logits(batch), "loss": np.array(base.loss(batch))} | zeros


class Segments(Property):
    """WKV in two segments, handing on the state and handing back its gradient, equals one pass."""

    def strategy(self, draw: Draw) -> Inputs:
        T, H, N = 1 + draw.size(140, *SPANS), draw.size(2), HEAD_SIZE
        x = {name: draw.between(-1, 1, T, H * N) for name in ("r", "k", "v", "dy")}
        key = draw.between(-1, 1, T, H * N) / N**0.5
        x |= {"w": draw.between(-6, -0.5, T, H * N), "a": -key, "b": key * abs(x["r"])}
        x |= {name: draw.between(-1, 1, 1, H, N, N) for name in ("state", "dfinal_state")}
        return x | {"first_tokens": draw.size(T - 1, *SPANS), "span": draw.choice(SPANS)}

    def both(self, runtime: Runtime, precision: Precision, x: Inputs) -> tuple[Tensors, Tensors]:
        def run(*parts: slice) -> Tensors:
            p, saved, pieces = Program(runtime, precision), [], list[dict[str, Tensor]]()
            state, dstate = map(Uploads(p, x).float32, ("state", "dfinal_state"))
            span = Uploads(p, x).span()
            for part in parts:
                own = {name: x[name][part] for name in (*WkvInputs._fields, "dy")}
                up = Uploads(p, own | {"positions": document_positions(1, len(own["dy"]))})
                inputs = WkvInputs(*map(up.real, WkvInputs._fields)), up.positions(), span
                y, final, wkv_saved = wkv_forward(p, *inputs, state)
                saved.append(
                    (y, partial(wkv_backward, p, up.real("dy"), *inputs, wkv_saved, state))
                )
                state = final
            for y, backward in reversed(saved):
                grads = backward(dstate)._asdict()
                dstate = grads.pop("dstate")
                pieces.insert(0, {"y": y} | grads)
            run_once(p)
            joined = {n: np.vstack([runtime.download(d[n]) for d in pieces]) for n in pieces[0]}
            return joined | {"state": runtime.download(state), "dstate": runtime.download(dstate)}

        return run(np.s_[: x["first_tokens"]], np.s_[x["first_tokens"] :]), run(np.s_[:])


class EverythingSelected(Property):
    """MoBA with a `top_k` that leaves no block out equals dense attention.

    They add in different orders, so q, k and v are never such that a gradient is all cancellation.
    """

    bound = bounds.REGROUPED

    def strategy(self, draw: Draw) -> Inputs:
        B, T, H = draw.size(2), draw.size(200, CHUNK, STAGE_TOKENS), draw.size(2)
        top_k = draw.choice((1, 2, 3, 5))
        chunk = min(ceil_div(T, top_k + 1) + draw.size(4) - 1, T)
        x = {"qkv": spread(draw.rng, (B * T, 3 * H * HEAD_SIZE))}
        x["dy"] = draw.values(B * T, H * HEAD_SIZE)
        return x | {"positions": draw.positions(B, T, chunk), "chunk": chunk, "top_k": top_k}

    def both(self, runtime: Runtime, precision: Precision, x: Inputs) -> tuple[Tensors, Tensors]:
        def run(selects: bool) -> Tensors:
            """Calls the ops directly, since a model would not select at these sizes."""
            p = Program(runtime, precision)
            up = Uploads(p, x)
            qkv, positions = up.real("qkv"), up.positions()
            selected = moba_select(p, qkv, positions, x["chunk"], x["top_k"]) if selects else None
            pattern = Pattern(positions, selected, x["chunk"])
            attended = attention_forward(p, qkv, pattern)
            dqkv = attention_backward(p, up.real("dy"), qkv, pattern, attended)
            run_once(p)
            parts = runtime.download(attended.y), *np.hsplit(runtime.download(dqkv), 3)
            named = zip(("y", "dq", "dk", "dv"), parts, strict=True)
            return {name: part.astype(np.float32) for name, part in named}

        return run(selects=True), run(selects=False)


def _engine(runtime: Runtime, precision: Precision, x: Inputs) -> KernelEngine:
    return KernelEngine(runtime, x["config"], weights_of(x), precision)


def _stepped(engine: KernelEngine, batches: list[Batch], l2wrap: bool = False) -> Tensors:
    """The loss and the gradients of a step that leaves the weights alone."""
    loss = engine.step(batches, AdamW(lr=0), l2wrap).loss
    return {"loss": np.array(loss)} | engine.store.grads()
