"""transformers' decoding step: compiled, on a static cache, with sampling on the GPU."""

import gc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM
from transformers.cache_utils import Cache, StaticLayer

from gradgate.oracle.spec.families.qwen3 import Qwen3
from gradgate.parity.bench.launch_peer import Answer, Spec
from gradgate.parity.peers.decoding import Step, fastest
from gradgate.parity.peers.transformer.base_model import random_folder

COMPILE: dict[str, Any] = {"fullgraph": True, "dynamic": False}
ATTENTION = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention": SDPBackend.FLASH_ATTENTION}
# With one row, this makes each matmul a tuned Triton reduction, fused with its neighbours.
TUNED = {"coordinate_descent_tuning": True}


class Decoder:
    """Qwen3 with `T` random keys and values in its cache, and room for exactly one more.

    Each step decodes position `T` anew. So attention needs no mask, with which transformers would
    copy the cache for each query head. Each layer has a cache of its own, in which it is layer 0,
    so that one compiled block serves them all.
    """

    def __init__(self, config: Qwen3, spec: Spec, device: torch.device) -> None:
        torch.manual_seed(0)
        with random_folder(config, device) as folder:
            self.model = AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.bfloat16, device_map={"": device}, attn_implementation="sdpa"
            )
        B, T = spec["B"], spec["T"]
        self.tokens = torch.randint(config.vocab_size, (B, 1), device=device)
        self._T = T
        self._position = torch.full((1, 1), T, device=device)
        self._temperature, self._top_p = spec["temperature"], spec["top_p"]
        self.caches = []
        like = torch.empty(B, config.kv_heads, 0, config.head_size).to(device, torch.bfloat16)
        for layer in self.model.model.layers:
            layer.self_attn.layer_idx = 0
            stored = StaticLayer(max_cache_len=T + 1)
            stored.lazy_initialization(like, like)
            stored.keys.normal_()
            stored.values.normal_()
            self.caches.append(Cache(layers=[stored]))

    def variants(self) -> dict[str, Callable[[], Step]]:
        tunings = {"": {}, ", tuned": TUNED} if len(self.tokens) == 1 else {"": {}}
        return {
            name + suffix: partial(self.compiled, backend, options)
            for suffix, options in tunings.items()
            for name, backend in ATTENTION.items()
        }

    def compiled(self, backend: SDPBackend, options: dict[str, bool]) -> Step:
        embed, block, head = (
            torch.compile(part, options=options or None, **COMPILE)
            for part in (_embed, _block, _head)
        )
        body = self.model.model
        lengths = [cache.layers[0].cumulative_length for cache in self.caches]
        for length in lengths:
            length.fill_(self._T)

        def step() -> Tensor:
            hidden, rope = embed(body.embed_tokens, body.rotary_emb, self.tokens, self._position)
            for layer, cache in zip(body.layers, self.caches, strict=True):
                hidden = block(layer, hidden, rope, cache, backend)
            logits = head(body.norm, self.model.lm_head, hidden)
            self.tokens.copy_(sample(logits, self._temperature, self._top_p))
            torch._foreach_sub_(lengths, 1)
            return logits

        return step


def sample(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    """Draw ids (B,1) from logits (B,V), as transformers' warpers and `multinomial` would.

    It takes less time: it sorts 16-bit keys, and scatters nothing back.
    """
    ordered, ids = logits.sort(descending=True)
    totals = torch.compile(_weights, **COMPILE)(ordered, temperature).cumsum(-1)
    last = totals.shape[1] - 1
    kept = totals.gather(1, torch.searchsorted(totals, top_p * totals[:, last:]))
    return ids.gather(1, torch.searchsorted(totals, kept * torch.rand_like(kept)).clamp_(max=last))


def measure(spec: Spec, device: torch.device, wait_for_turn: Callable[[], None]) -> Answer:
    """Time a token. Before `wait_for_turn`, a model of one layer compiles every variant."""
    config = Qwen3.from_dict(spec["config"])
    with torch.no_grad():
        _compile(Decoder(replace(config, layers=1), spec, device))
        gc.collect()
        torch.cuda.empty_cache()
        wait_for_turn()
        return fastest(Decoder(config, spec, device).variants(), spec["steps"], device)


def _compile(decoder: Decoder) -> None:
    for build in decoder.variants().values():
        with suppress(Exception):  # it fails again when it is timed, and is reported then
            build()()


def _embed(table: Any, rotary: Any, tokens: Tensor, position: Tensor) -> tuple[Tensor, Any]:
    hidden = table(tokens)
    return hidden, rotary(hidden, position)


def _block(layer: Any, hidden: Tensor, rope: Any, cache: Cache, backend: SDPBackend) -> Tensor:
    with sdpa_kernel(backend):  # in here, so that it is part of the key of the compiler's caches
        return layer(hidden, position_embeddings=rope, past_key_values=cache, use_cache=True)


def _head(norm: Any, head: Any, hidden: Tensor) -> Tensor:
    return head(norm(hidden[:, 0]))


def _weights(ordered: Tensor, temperature: float) -> Tensor:
    return ((ordered.float() - ordered[:, :1].float()) / temperature).exp()
