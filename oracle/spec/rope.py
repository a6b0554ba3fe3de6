"""The settings of rotary position embeddings, and how a config.json states them."""

import math
import warnings
from dataclasses import dataclass
from typing import Literal, get_args

from gradgate.oracle.spec.errors import GradgateError, check_choice, check_positive, check_size
from gradgate.oracle.spec.json_fields import Fields

RopeKind = Literal["default", "linear", "llama3", "yarn"]

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_ANY_ROPE = {"rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL_LENGTH}
_YARN = {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
_ROPE_KEYS = {
    "default": _ANY_ROPE,
    "linear": _ANY_ROPE | {"factor"},
    "llama3": _ANY_ROPE | {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": _ANY_ROPE | {"factor", "finetuned", "attn_factor"} | _YARN,
}


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Scaling slows all frequencies, or only the low ones, by `factor`.

    llama3 and yarn count the turns that a frequency makes within `original_length` tokens. Up to
    `few_turns` it is slowed fully, and from `many_turns` on not at all: llama3's `low_freq_factor`
    and `high_freq_factor`, yarn's `beta_slow` and `beta_fast`. `attention_factor` multiplies both
    q and k. `truncate` is yarn's, and makes its ramp start and end at whole channels.
    """

    theta: float = 10_000.0
    kind: RopeKind = "default"
    factor: float = 1.0
    original_length: int = 2048
    few_turns: float = 1.0
    many_turns: float = 32.0
    attention_factor: float = 1.0
    truncate: bool = True

    def __post_init__(self) -> None:
        check_choice("The RoPE type", self.kind, get_args(RopeKind))
        check_size("RoPE's original length", self.original_length, least=1)
        for name in ("theta", "factor", "few_turns", "many_turns", "attention_factor"):
            check_positive(f"RoPE's {name}", getattr(self, name))
        if self.theta <= 1:
            raise GradgateError(f"RoPE's theta must be above 1, not {self.theta}.")
        if self.many_turns < self.few_turns:
            raise GradgateError(
                f"RoPE's scaling ends at {self.many_turns} turns, before it starts at "
                f"{self.few_turns}."
            )


def read_rope(fields: Fields, length: int, theta: float) -> Rope:
    """Read RoPE from a config.json's new layout, its old one, or both if they agree."""
    layouts = [fields.inner(key) for key in ("rope_parameters", "rope_scaling")]
    given = [layout for layout in layouts if layout.values] or layouts[:1]
    ropes = {_rope(layout, fields, length, theta) for layout in given}
    if len(ropes) > 1:
        raise GradgateError(
            f"{fields.origin} has both rope_parameters and rope_scaling, and they disagree; "
            "move everything into rope_parameters."
        )
    return ropes.pop()


def _rope(rope: Fields, model: Fields, length: int, theta: float) -> Rope:
    type_key = "rope_type" if rope.get("rope_type", str) else "type"
    if (kind := rope.get(type_key, str, "default")) not in _ROPE_KEYS:
        rope.refuse(type_key, f"gradgate computes only the RoPE types {', '.join(_ROPE_KEYS)}")
    for key, value in rope.values.items():
        if value is not None and key not in _ROPE_KEYS[kind]:
            rope.refuse(key, f"that is no part of {kind} RoPE")
    for fields in (rope, model):
        if fields.get("partial_rotary_factor", float, 1) != 1:
            fields.refuse("partial_rotary_factor", "gradgate rotates only whole heads")

    theta = rope.get("rope_theta", float, model.get("rope_theta", float, theta))
    original = model.get(_ORIGINAL_LENGTH, int, rope.get(_ORIGINAL_LENGTH, int, length))
    check_size(_ORIGINAL_LENGTH, original, least=1)
    if kind == "default":
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, kind, rope.need("factor", float))
    if kind == "llama3":
        few, many = (rope.need(f"{end}_freq_factor", float) for end in ("low", "high"))
        return Rope(theta, kind, rope.need("factor", float), original, few, many)
    factor = rope.get("factor", float, length / original)
    _note_attn_factor(rope, factor)
    return Rope(
        theta,
        kind,
        factor,
        original,
        few_turns=rope.get("beta_slow", float) or 1,
        many_turns=rope.get("beta_fast", float) or 32,
        attention_factor=rope.get("attention_factor", float, _yarn_attention(rope, factor)),
        truncate=bool(rope.get("truncate", bool, "truncate" not in rope.values)),
    )


def _note_attn_factor(rope: Fields, factor: float) -> None:
    """Say what becomes of a key that DeepSeek-R1-0528-Qwen3 has, and only older vLLMs apply.

    They multiply YaRN's own factor by it. An adapter trained so would be wrong in transformers.
    """
    given = rope.get("attn_factor", float, 1)
    if given != 1 and rope.get("attention_factor", float) is None:
        usual = _yarn_attention(rope, factor)
        warnings.warn(
            f"{rope.origin} sets attn_factor, which older versions of vLLM apply. As in "
            f"transformers, YaRN's attention factor stays {usual:.4g}; for theirs, add "
            f'"attention_factor": {usual * given:.7g} beside it.',
            stacklevel=2,
        )


def _yarn_attention(rope: Fields, factor: float) -> float:
    """The paper's 1 + 0.1 ln(factor), or DeepSeek's ratio of two such terms."""
    growth = 0.1 * math.log(max(factor, 1))
    above, below = rope.get("mscale", float), rope.get("mscale_all_dim", float)
    if not (above and below):
        return 1 + growth
    check_positive("mscale_all_dim", below)
    return (1 + above * growth) / (1 + below * growth)
