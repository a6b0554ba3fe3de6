"""The settings of rotary position embeddings, and how a config.json states them."""

import math
import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

from gradgate.oracle.spec.errors import GradgateError, check_choice, check_positive, check_size
from gradgate.oracle.spec.json_fields import Fields

RopeKind = Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"]

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_ANY_ROPE = {"rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL_LENGTH}
_YARN = {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
_ROPE_KEYS = {
    "default": _ANY_ROPE,
    "linear": _ANY_ROPE | {"factor"},
    "llama3": _ANY_ROPE | {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": _ANY_ROPE | {"factor", "finetuned", "attn_factor"} | _YARN,
    "longrope": _ANY_ROPE | {"factor", "attention_factor", "short_factor", "long_factor"},
    "proportional": _ANY_ROPE | {"factor"},
}


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Scaling slows all frequencies, or only the low ones, by `factor`.

    llama3 and yarn count the turns that a frequency makes within `original_length` tokens. Up to
    `few_turns` it is slowed fully, and from `many_turns` on not at all: llama3's `low_freq_factor`
    and `high_freq_factor`, yarn's `beta_slow` and `beta_fast`. `attention_factor` multiplies both
    q and k. `truncate` is yarn's, and makes its ramp start and end at whole channels.

    Only the first `fraction` of a head's channels are rotated. But proportional RoPE pairs all of
    them, and turns that fraction of the pairs. longrope slows each frequency by its own factor,
    from `long_factors` in a document of over `original_length` tokens.

    A query is also multiplied by 1 + `query_growth` · ln(1 + position // `original_length`).
    """

    theta: float = 10_000.0
    kind: RopeKind = "default"
    factor: float = 1.0
    original_length: int = 2048
    few_turns: float = 1.0
    many_turns: float = 32.0
    attention_factor: float = 1.0
    truncate: bool = True
    fraction: float = 1.0
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    query_growth: float = 0.0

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
        if not 0 < self.fraction <= 1:
            raise GradgateError(f"RoPE cannot rotate {self.fraction} of a head.")
        for factor in (*self.short_factors, *self.long_factors):
            check_positive("Each of LongRoPE's factors", factor)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        lists: dict[str, Any] = {
            name: tuple(x) for name, x in stored.items() if isinstance(x, list)
        }
        return cls(**stored | lists)

    def rotated(self, N: int) -> int:
        """How many of a head's N channels are paired."""
        return N if self.kind == "proportional" else int(N * self.fraction)

    def check_fits(self, N: int) -> None:
        pairs, odd = divmod(self.rotated(N), 2)
        if odd or not pairs:
            raise GradgateError(f"RoPE needs an even head size, not {self.rotated(N)}.")
        counts = {len(self.short_factors), len(self.long_factors)}
        if self.kind == "longrope" and counts != {pairs}:
            raise GradgateError(f"LongRoPE needs {pairs} short factors, and as many long ones.")

    def with_score_scale(self, scale: float, N: int) -> Self:
        """The RoPE, on whole heads, after which attention's usual 1/√N amounts to this scale."""
        return replace(
            self, attention_factor=math.sqrt(scale * math.sqrt(N)) * self.attention_factor
        )

    def is_long(self, length: int) -> bool:
        return self.kind == "longrope" and length > self.original_length

    def for_length(self, length: int) -> Self:
        """The RoPE of a document of this many tokens, of which a pass sees only some."""
        factors = self.long_factors if self.is_long(length) else self.short_factors
        return replace(self, short_factors=factors, long_factors=factors)


def read_rope(fields: Fields, length: int, theta: float, computes: Collection[str] = ()) -> Rope:
    """Read RoPE from a config.json's new layout, its old one, or both if they agree.

    `computes` are the keys that the family takes besides the usual ones.
    """
    layouts = [fields.inner(key) for key in ("rope_parameters", "rope_scaling")]
    given = [layout for layout in layouts if layout.values] or layouts[:1]
    ropes = {_rope(layout, fields, length, theta, computes) for layout in given}
    if len(ropes) > 1:
        raise GradgateError(
            f"{fields.origin} has both rope_parameters and rope_scaling, and they disagree; "
            "move everything into rope_parameters."
        )
    return ropes.pop()


def read_two_ropes(fields: Fields, length: int, theta: float, local: float) -> tuple[Rope, Rope]:
    """Read the RoPE of full attention and that of a window, given their default thetas.

    The old layout's rope_scaling is only full attention's.
    """
    both, model = fields.inner("rope_parameters"), fields.without("rope_theta")
    for key in both.values.keys() - {"full_attention", "sliding_attention"}:
        both.refuse(key, "it must have an object for full_attention and for sliding_attention")
    full, scaling = both.inner("full_attention"), fields.inner("rope_scaling")
    full = replace(scaling, values=full.values | scaling.values) if scaling.values else full
    sliding = _rope(both.inner("sliding_attention"), model, length, local, ())
    return _rope(full, fields, length, theta, ()), sliding


def _rope(
    rope: Fields, model: Fields, length: int, theta: float, computes: Collection[str]
) -> Rope:
    type_key = "rope_type" if rope.get("rope_type", str) else "type"
    if (kind := rope.get(type_key, str, "default")) not in _ROPE_KEYS:
        rope.refuse(type_key, f"gradgate computes only the RoPE types {', '.join(_ROPE_KEYS)}")
    for key, value in rope.values.items():
        if value is not None and key not in _ROPE_KEYS[kind] and key not in computes:
            rope.refuse(key, f"that is no part of {kind} RoPE")
    partial = "partial_rotary_factor"
    for fields in (rope, model):
        if (
            fields.get(partial, float, 1) != 1
            and partial not in computes
            and kind != "proportional"
        ):
            fields.refuse(partial, "this family rotates only whole heads")

    theta = rope.get("rope_theta", float, model.get("rope_theta", float, theta))
    original = model.get(_ORIGINAL_LENGTH, int, rope.get(_ORIGINAL_LENGTH, int, length))
    check_size(_ORIGINAL_LENGTH, original, least=1)
    fraction = rope.get(partial, float, model.get(partial, float, 1.0))
    scaled = replace(_scaled(kind, rope, theta, length, original), fraction=fraction)
    if growth := rope.get("llama_4_scaling_beta", float):
        return replace(scaled, query_growth=growth, original_length=original)
    return scaled


def _scaled(kind: RopeKind, rope: Fields, theta: float, length: int, original: int) -> Rope:
    if kind == "default":
        return Rope(theta)
    if kind == "proportional":
        return Rope(theta, kind, rope.get("factor", float, 1.0))
    if kind == "linear":
        return Rope(theta, kind, rope.need("factor", float))
    if kind == "llama3":
        few, many = (rope.need(f"{end}_freq_factor", float) for end in ("low", "high"))
        return Rope(theta, kind, rope.need("factor", float), original, few, many)
    factor = rope.get("factor", float, length / original)
    if kind == "longrope":
        usual = math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
        return Rope(
            theta,
            kind,
            original_length=original,
            attention_factor=rope.get("attention_factor", float, usual),
            short_factors=tuple(rope.need("short_factor", tuple)),
            long_factors=tuple(rope.need("long_factor", tuple)),
        )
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
