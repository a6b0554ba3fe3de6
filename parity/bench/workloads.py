"""What the benchmark times, and how each workload is gated first."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.attention import Heads
from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.families import stored_config
from gradgate.oracle.spec.families.gemma3 import Gemma3
from gradgate.oracle.spec.families.qwen3 import Qwen3
from gradgate.oracle.spec.families.qwen3_5 import LINEAR, Qwen3_5
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.families.transformer import FULL, SLIDING, TransformerConfig
from gradgate.oracle.spec.layers import HEAD_SIZE, LowRank
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.oracle.spec.rope import Rope
from gradgate.parity.bench.decoding import DecodeWorkload, Prompts, PromptWorkload
from gradgate.parity.bench.floors import Work, work_of
from gradgate.parity.bench.gated import Gated
from gradgate.parity.compare import kinds
from gradgate.parity.compare.sampling import WHOLE_ROWS
from gradgate.parity.gate.cases.large import LargeCase
from gradgate.parity.gate.cases.model import ModelCase
from gradgate.parity.gate.replay import Replay
from gradgate.parity.ops.attention import AttentionCase
from gradgate.parity.ops.delta_rule import DeltaCase
from gradgate.parity.ops.wkv import WkvCase
from gradgate.parity.report.results import CaseResult


@dataclass(frozen=True)
class ModelWorkload:
    """A model's step. `whole` also gates it whole at this size; `deterministic` is train's flag."""

    case: LargeCase
    steps: int
    precisions: tuple[Precision, ...] = ("fast",)
    whole: bool = False
    deterministic: bool = False
    peers: tuple[str, ...] = ()  # those that are timed on the same step

    def gate_apart(self, runtime: Runtime, precision: Precision) -> list[CaseResult]:
        """Run the checks that need memory of their own, before the timed model is built."""
        c = self.case
        runtime.tunes = not self.deterministic
        case = ModelCase(f"{c.name}, whole", c.config, c.B, c.T)
        return [case.run(runtime, precision)] if self.whole else []

    def gate(self, runtime: Runtime, precision: Precision) -> Gated:
        runtime.tunes = not self.deterministic
        engine, step = self.case.prepare(runtime, precision)
        checks = [self.case.check(engine, step)]

        def finite_step() -> bool:
            return bool(np.isfinite(step(AdamW(lr=1e-4))))

        return Gated(checks, engine.last_program, finite_step, self.case.B * self.case.T)

    def work(self, program: Program) -> Work:
        return _arithmetic(program)

    def peer_spec(self) -> dict[str, Any]:
        c = self.case
        kind = "step" if c.updates else "gradients"
        sizes = {"B": c.B, "T": c.T, "steps": self.steps}
        return sizes | {
            "kind": kind,
            "config": stored_config(c.config)[1],
            "recompute": c.recompute,
        }


@dataclass(frozen=True)
class OpWorkload:
    """One op, forward and backward."""

    case: WkvCase | AttentionCase | DeltaCase
    steps: int
    precisions: tuple[Precision, ...] = ("fast",)
    peers: tuple[str, ...] = ()

    def gate_apart(self, runtime: Runtime, precision: Precision) -> list[CaseResult]:
        return []

    def gate(self, runtime: Runtime, precision: Precision) -> Gated:
        program, replay = self.case.program(runtime, precision), Replay(sampled=WHOLE_ROWS)
        replay(program)
        result = CaseResult(self.case.name, precision, {kinds.OPS: replay.checks()})
        # Here dy is given, but in a model the backward has to wait for the forward.
        phases = groupby(program.calls, lambda call: call.phase)
        graphs = [runtime.capture([x for c in calls for x in c.launches]) for _, calls in phases]

        def step() -> bool:
            for graph in graphs:
                graph()
            runtime.synchronize()
            return True  # the inputs never change, so the results are the checked ones

        return Gated([result], program, step, self.case.B * self.case.T)

    def work(self, program: Program) -> Work:
        c = self.case
        if isinstance(c, AttentionCase):
            return _arithmetic(program)
        if isinstance(c, DeltaCase):  # each input is read twice and has a gradient; then y and dy
            N, group = c.heads
            head_bytes = (3 * 2 / group + 3 + 2) * N * program.real.itemsize + 3 * 2 * 4
            return Work(bytes=c.B * c.T * c.H * head_bytes)
        # Six inputs and y; then those inputs again, dy and six gradients.
        return Work(bytes=20 * c.B * c.T * c.H * HEAD_SIZE * program.real.itemsize)

    def peer_spec(self) -> dict[str, Any]:
        c = self.case
        sizes = {"B": c.B, "T": c.T, "H": c.H, "steps": self.steps}
        if isinstance(c, AttentionCase):
            kind = "moba" if c.top_k else "attention"
            return sizes | {"kind": kind, "N": c.heads.N, "chunk": c.chunk, "top_k": c.top_k}
        if isinstance(c, DeltaCase):
            return sizes | c.heads._asdict() | {"kind": "delta_rule", "decays": c.decays}
        return sizes | {"kind": "wkv"}


Workload = ModelWorkload | OpWorkload | DecodeWorkload


def _arithmetic(program: Program) -> Work:
    works = [work_of(launch) for launch in program.launches]
    return Work(sum(x.flops for x in works), fp8_flops=sum(x.fp8_flops for x in works))


def _adapted(config: TransformerConfig, dropout: float = 0.0) -> TransformerConfig:
    return replace(config, lora=Lora(rank=16, alpha=32, targets=config.targets, dropout=dropout))


SMALL = RwkvConfig(8000, 512, 2048, LowRank(w=64, a=64, v=64, g=128), 6, 2, chunk=64, top_k=0)
TENTH = RwkvConfig.rwkv7(12, 768)
RWKV7_15B = RwkvConfig.rwkv7(24, 2048)
QWEN3_06B = Qwen3(151_936, 1024, 3072, 28, 16, 8, 128, rope=Rope(theta=1e6), tied=True)
QWEN3_4B = Qwen3(151_936, 2560, 9728, 36, 32, 8, 128, rope=Rope(theta=1e6), tied=True)
QWEN3_5_4B = Qwen3_5(
    *(248_320, 2560, 9216, 32, 16, 4, 256),
    rope=Rope(theta=1e7, fraction=0.25),
    tied=True,
    layer_types=(*[LINEAR] * 3, FULL),
)
GEMMA3_4B = Gemma3(
    *(262_144, 2560, 10_240, 34, 8, 4, 256),
    rope=Rope(theta=1e6, kind="linear", factor=8.0),
    tied=True,
    layer_types=(*[SLIDING] * 5, FULL),
    window=1024,
    local_rope=Rope(theta=1e4),
)
LORA = _adapted(QWEN3_4B)
QLORA = replace(LORA, quantize="nf4-double")
PYTORCH, LORA_PEERS = ("pytorch",), ("peft", "peft-liger", "unsloth")
RWKV_PEERS, WKV_PEERS = ("rwkv-lm", *PYTORCH), ("wind-rwkv", "fla", "rwkv-lm-wkv", *PYTORCH)
MOBA_PEERS = ("flash-moba",)
COMPILED = ("compile", "compile-liger", "torchao-tensorwise", "torchao-rowwise")
WITH_FP8: tuple[Precision, ...] = ("fast", "fp8")

_WORKLOADS: list[Workload] = [
    ModelWorkload(
        LargeCase("rwkvx-small", SMALL, B=1, T=512, updates=False),
        steps=30,
        precisions=("strict", "fast"),
        whole=True,
        peers=PYTORCH,
    ),
    ModelWorkload(LargeCase("rwkv7-0.1b", TENTH, B=64, T=512), steps=10, peers=RWKV_PEERS),
    ModelWorkload(
        LargeCase("rwkv7-0.1b-deterministic", TENTH, B=64, T=512), steps=10, deterministic=True
    ),
    ModelWorkload(
        LargeCase("rwkv7-0.1b-lean", TENTH, B=64, T=512, recompute=True),
        steps=10,
        peers=("rwkv-lm",),
    ),
    ModelWorkload(LargeCase("rwkv7-0.1b-long", TENTH, B=8, T=4096), steps=10, peers=RWKV_PEERS),
    ModelWorkload(
        LargeCase("rwkv7-1.5b", RWKV7_15B, B=4, T=4096),
        steps=5,
        precisions=WITH_FP8,
        peers=(*RWKV_PEERS, "rwkv-lm-fp8"),
    ),
    OpWorkload(
        WkvCase("wkv7-wide", B=8, T=4096, H=64), steps=30, peers=(*WKV_PEERS, "fla-tilelang")
    ),
    OpWorkload(WkvCase("wkv7-long", B=1, T=32_768, H=12), steps=30, peers=WKV_PEERS),
    OpWorkload(
        AttentionCase("moba-64k", B=1, T=65_536, H=16, chunk=512, top_k=3),
        steps=10,
        peers=MOBA_PEERS,
    ),
    OpWorkload(
        AttentionCase("moba-flash", B=2, T=65_536, H=16, chunk=128, top_k=7, heads=Heads(N=128)),
        steps=10,
        peers=MOBA_PEERS,
    ),
    ModelWorkload(
        LargeCase("qwen3-0.6b", QWEN3_06B, B=8, T=2048),
        steps=10,
        precisions=WITH_FP8,
        peers=COMPILED,
    ),
    ModelWorkload(LargeCase("qwen3-4b-qlora-short", QLORA, B=1, T=128), steps=30, peers=LORA_PEERS),
    ModelWorkload(
        LargeCase("qwen3-4b-lora", LORA, B=4, T=2048),
        steps=5,
        precisions=WITH_FP8,
        peers=(*LORA_PEERS, *COMPILED, "unsloth-fp8"),
    ),
    ModelWorkload(LargeCase("qwen3-4b-lora-dropout", _adapted(QWEN3_4B, 0.05), 4, 2048), steps=5),
    ModelWorkload(LargeCase("qwen3-4b-qlora", QLORA, B=4, T=2048), steps=5, peers=LORA_PEERS),
    ModelWorkload(
        LargeCase("qwen3-4b-qlora-lean", QLORA, B=4, T=2048, recompute=True),
        steps=5,
        peers=LORA_PEERS,
    ),
    OpWorkload(
        AttentionCase("attention-2k", B=4, T=2048, H=32, heads=Heads(N=128)),
        steps=30,
        peers=("cudnn",),
    ),
    OpWorkload(DeltaCase("deltanet-2k", B=4, T=2048, H=32), steps=30, peers=("flash-qla", "fla")),
    ModelWorkload(
        LargeCase("qwen3.5-4b-lora", _adapted(QWEN3_5_4B), B=4, T=2048),
        steps=5,
        peers=("peft-liger", "unsloth", "unsloth-qla"),
    ),
    ModelWorkload(
        LargeCase("gemma3-4b-lora", _adapted(GEMMA3_4B), B=4, T=2048),
        steps=5,
        peers=("peft-liger", "unsloth"),
    ),
    *(
        DecodeWorkload(Prompts(name + suffix, replace(config, frozen=True), B, 1024), 20, peers=own)
        for name, config, own in (
            ("qwen3-4b-decode", QWEN3_4B, ("transformers-static",)),
            ("rwkv7-1.5b-decode", RWKV7_15B, ("albatross", "albatross-fp32")),
        )
        for suffix, B in (("", 1), ("-256", 256))
    ),
    DecodeWorkload(Prompts("qwen3-4b-lora-decode", LORA, B=1, T=1024), steps=20),
    PromptWorkload(Prompts("qwen3-4b-prompt", replace(QWEN3_4B, frozen=True), 1, 1225), steps=20),
]
WORKLOADS = {workload.case.name: workload for workload in _WORKLOADS}
