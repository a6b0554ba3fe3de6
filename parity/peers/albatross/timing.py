"""Gives Albatross our random weights, tunes it for the GPU, and times its decoding step."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.parity.bench.launch_peer import Answer, Spec
from gradgate.parity.peers.albatross import checkout
from gradgate.parity.peers.decoding import Step, fastest, time_token
from gradgate.parity.samples import random_weights

Matmul = Callable[[Tensor, Tensor], Tensor]
Sampler = Callable[[Tensor], Tensor]  # logits (B,V) -> ids (B,)

# Each peer's type of state, its `WKV_MODE`, and the extension with that mode's kernel.
STATES = {
    "albatross": ("float16", "fp16", "rwkv7_wkv_fp16_v2"),
    "albatross-fp32": ("float32", "fp32io16", "rwkv7_wkv_fp32_v2"),
}
# The settings that it calls faster, at a cost in memory. The second is only for one row.
BATCHED = {"RKV_MODE": "on", "ORIG_LINEAR_GROUPS": {"ffn_key", "head"}}
FUSED = {"CMIX_SPARSE": "auto"}
# How the names of the matrices end in each of its `ORIG_LINEAR_GROUPS`, or enough of them.
GROUPS = {"att_c2c": "att.output.weight", "ffn_key": "ffn.key.weight", "head": "head.weight"}
WORKSPACE_MIB, ALGORITHMS = 32, 8  # of cuBLASLt
APP_TOP_K = 500  # its demo samples among only these


class Albatross:
    """Albatross's kernels and weights, from which it builds a step for each choice of settings."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self._spec, self._device = spec, device
        self._state_type, self._mode, wkv = STATES[spec["peer"]]
        script = f"{checkout.ENGINE} --wkv {self._mode}"
        self._ops, *_ = (
            checkout.kernels(name, script) for name in ("rwkv7_v3a_ops", "rwkv7_fast_ops_fp16", wkv)
        )
        self._sampler = checkout.kernels("rwkv7_state_fwd_fp16", str(checkout.SAMPLER))
        self._config = RwkvConfig.from_dict(spec["config"])
        drawn = random_weights(np.random.default_rng(0), self._config)
        self._weights = {name: torch.from_numpy(x).bfloat16() for name, x in drawn.items()}
        self._matmuls: dict[str, Matmul] = {}

    def measure(self) -> Answer:
        """Time every variant. The memory leaves out the weights that each is loaded from."""
        self._weights = {name: x.to(self._device) for name, x in self._weights.items()}
        settings = {"": {}, ", batched RKV": BATCHED}
        if self._spec["B"] == 1:
            settings |= {f"{name}, fused FFN": x | FUSED for name, x in settings.items()}
        variants = {
            f"{self._state_type} states{name}{tuned}{sampler}": partial(
                self._step, chosen, bool(tuned), sample
            )
            for sampler, sample in self._samplers().items()
            for tuned in ("", ", tuned")
            for name, chosen in settings.items()
        }
        answer = fastest(variants, self._spec["steps"], self._device)
        if "gib" in answer:
            spare = sum(x.nbytes for x in self._weights.values())
            answer["gib"] = round(answer["gib"] - spare / 2**30, 3)
        return answer

    def _samplers(self) -> dict[str, Sampler]:
        B, temperature, top_p = (self._spec[key] for key in ("B", "temperature", "top_p"))
        penalties = torch.zeros(B, self._config.vocab_size, device=self._device)
        generators, of_app = self._sampler.setup_rand(0, B), checkout.app_sampler()
        fused = self._sampler.batch_sampling_repetition_temperature_topk_topp
        options = 0.0, 0.0, 0.0, temperature, -1, top_p  # no penalties, and no top-k
        return {
            f", top-{APP_TOP_K}": lambda logits: of_app(logits, temperature, top_p, APP_TOP_K),
            "": lambda logits: fused(logits.float(), penalties, generators, *options),
        }

    def _step(self, settings: dict[str, Any], tunes: bool, sample: Sampler) -> Step:
        engine, spec, device = checkout.engine_module(), self._spec, self._device
        vars(engine).update(settings, WKV_MODE=self._mode, EMB_DEVICE="gpu")
        with patch.object(torch, "load", return_value=dict(self._weights)):
            model = engine.RWKV7()
        if tunes:
            self._tune(model, engine.ORIG_LINEAR_GROUPS)
        B, V = spec["B"], self._config.vocab_size
        state, tokens = model.zero_state(B), torch.randint(V, (B, 1), device=device)

        def step() -> Tensor:
            logits = model.forward(tokens, state).view(B, V)
            tokens.copy_(sample(logits).view(B, 1))
            return logits

        return step

    def _tune(self, model: Any, groups: set[str]) -> None:
        """Replace its table of matmuls, which is for the RTX 5090, as its README advises."""
        for group in groups - self._matmuls.keys():
            weights = [x for name, x in model.z.items() if name.endswith(GROUPS[group])]
            self._matmuls[group] = min(self._candidates(), key=partial(self._matmul_ms, weights))
        usual = model.linear_orig_layout

        def linear(x: Tensor, weight: Tensor, path: Any, group: str) -> Tensor:
            if group in groups:
                return self._matmuls[group](x.contiguous(), weight)
            return usual(x, weight, path, group)

        model.linear_orig_layout = linear

    def _candidates(self) -> list[Matmul]:
        def bound(op: Any, *options: int) -> Matmul:
            return lambda x, weight: op(x, weight, *options)

        ops = self._ops
        found = [bound(ops.linear_f16_orig_lt_cfg, WORKSPACE_MIB, i) for i in range(ALGORITHMS)]
        if self._spec["B"] == 1:
            found += [bound(ops.linear_orig_rows_exact_f16, 128, 2, by4) for by4 in (False, True)]
        return [ops.linear_f16_orig, *found]

    def _matmul_ms(self, weights: list[Tensor], matmul: Matmul) -> float:
        """Time a matmul on every layer's matrix in turn, so that none stays in the L2 cache."""
        x = torch.randn(self._spec["B"], 1, self._config.width).to(weights[0])
        return time_token(lambda: [matmul(x, w) for w in weights][-1], 3, self._device)["ms"]


def measure(spec: Spec, device: torch.device, wait_for_turn: Callable[[], None]) -> Answer:
    """Time a token. Before `wait_for_turn` the weights are drawn, and the GPU holds nothing."""
    torch.manual_seed(0)
    albatross = Albatross(spec, device)
    wait_for_turn()
    return albatross.measure()
