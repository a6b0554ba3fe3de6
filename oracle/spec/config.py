"""The base class of all model configs: layers, parameter names, and what is trained."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar, get_args

from gradgate.oracle.spec.errors import GradgateError, check_choice, check_size
from gradgate.oracle.spec.layers import (
    Attention,
    Layer,
    LayerInputs,
    Linear,
    Norm,
    RmsNorm,
    Shape,
    TimeMix,
)
from gradgate.oracle.spec.lora import Lora, SavedModule

Precision = Literal["strict", "fast", "fp8"]
Quantization = Literal["nf4", "nf4-double"]
Part = Literal["state", "attention"]

MOST_LAYERS = 4096

AnyMixer = TypeVar("AnyMixer")


def storage_of(precision: Precision) -> Precision:
    """The precision whose types and kernels it has. fp8 is `fast`, but for its large matmuls."""
    return "fast" if precision == "fp8" else precision


class Ends(NamedTuple):
    """A model's embedding, final norm and head. The head is the embedding if they are tied.

    The layers get embedding_norm(embedding_scale · embedding[ids]), and the logits are
    head(logit_scale · final_norm(x)). A `logit_cap` turns those into cap · tanh(logits / cap).
    """

    embedding: str
    final_norm: Norm
    head: str
    embedding_norm: Norm | None = None
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    layer_inputs: LayerInputs | None = None


@dataclass(frozen=True)
class ModelConfig(ABC):
    """A model's sizes, from which its family derives a list of layer specs.

    With `lora`, only the adapter is trained. `quantize` holds the linears in 4 bits, except for
    the modules in `unquantized`. A model that is quantised or `frozen`, and has neither an adapter
    nor a state, can only be run.

    Two fields are for recurrent models. `train_only` freezes all but their attention layers, or
    all but a state with which each row starts. With a `segment` the kernels take a row so many
    tokens at a time, which changes only the rounding.
    """

    family: ClassVar[str]  # its name in checkpoints, and a config.json's model_type
    projections: ClassVar[dict[str, str]]  # each LoRA target's module within a layer
    initialization: ClassVar[str]  # a scheme of gradgate/models/initialization.py
    gguf_architecture: ClassVar[str]  # llama.cpp's name for it
    export_dtype: ClassVar[str]  # unless the model's files state one
    peft_task: ClassVar[str | None] = None
    implies_world_tokenizer: ClassVar[bool] = False  # if it has that many tokens, and no other
    l2wrap: ClassVar[bool] = False  # whether training pulls the largest logit towards 0

    vocab_size: int
    width: int
    ffn_width: int
    _: KW_ONLY
    lora: Lora | None = None
    quantize: Quantization | None = None
    unquantized: tuple[str, ...] = ()
    frozen: bool = False
    train_only: Part | None = None
    segment: int = 0

    def __post_init__(self) -> None:
        for name in ("vocab_size", "width", "ffn_width"):
            check_size(name, getattr(self, name), least=1)
        check_size("segment", self.segment, least=0)
        if self.quantize is not None:
            check_choice("quantize", self.quantize, get_args(Quantization))
        if self.train_only is not None:
            check_choice("train_only", self.train_only, get_args(Part))
        if self.lora:
            self.lora.check_fits(tuple(self.projections), self.vocab_size)
            if self.train_only:
                raise GradgateError(
                    f"Train either an adapter or only the {self.train_only}, not both."
                )

    # What a family defines.

    @property
    @abstractmethod
    def ends(self) -> Ends: ...

    @property
    @abstractmethod
    def layer_count(self) -> int: ...

    @abstractmethod
    def layer_spec(self, index: int) -> Layer: ...

    @property
    @abstractmethod
    def title(self) -> str:
        """The architecture's name for people."""

    @property
    @abstractmethod
    def tuning_defaults(self) -> dict[str, Any]:
        """The run's settings that suit fine-tuning. Without `steps`, those follow the data."""

    @abstractmethod
    def shallow(self) -> Self:
        """The same model with the fewest layers that still do everything that its layers do."""

    @abstractmethod
    def miniature(self) -> Self:
        """A `shallow` model at small, awkward sizes, which the oracle can compute whole."""

    @abstractmethod
    def export_refusal(self, format: str) -> str | None:
        """Why this format of `gradgate export` cannot hold the model, if it cannot."""

    @property
    def layer_summary(self) -> str:
        return f"{self.layer_count} layer" + "s" * (self.layer_count > 1)

    def gguf_keys(self) -> dict[str, Any]:
        """The keys that llama.cpp needs beyond the usual sizes. Raises if it cannot run this."""
        return {}

    def spare_names(self) -> set[str]:
        """The names of the unused tensors that a file of this model may hold."""
        return set()

    def is_carried(self, name: str) -> bool:
        """Whether a tensor of the model's files takes no part in it, as a tower's does."""
        return name in self.spare_names()

    def with_prefix(self, prefix: str) -> Self:
        """The model under another of transformers' prefixes, if its names have one."""
        return self

    def trains(self, name: str) -> bool:
        """Whether this parameter of the model itself, not of its adapter, is trained."""
        return self.trains_base or name in self.saved_modules.values()

    def untied(self) -> Self:
        """The model with a head of its own."""
        return self

    def with_adapter(self, lora: Lora, shapes: Mapping[str, Shape]) -> Self:
        """The model with a saved adapter of these `shapes`, and with the vocabulary that it has.

        Its size is the number of rows of the adapter's embedding or head. Without those, the
        model's own grows by the token rows that directly follow its last token.
        """
        size = next(n for n in count(self.vocab_size) if n not in lora.tokens)
        whole = (shapes[name] for name in (self.embedding, self.head) if shapes.get(name))
        size = next(whole, (size,))[0]
        if size > self.vocab_size and len(lora.saved_modules) == 1:
            raise GradgateError(
                f"The adapter has {size:,} tokens in its {lora.saved_modules[0]}, but the model "
                f"only {self.vocab_size:,}."
            )
        return replace(self, lora=lora, vocab_size=size)

    def lr_scale(self, name: str) -> float:
        return 1.0

    @property
    def moba(self) -> tuple[int, int] | tuple[None, None]:
        """The `chunk` and `top_k` of a model whose attention can be sparse."""
        return None, None

    def with_moba(self, chunk: int | None, top_k: int | None) -> Self:
        """The config with MoBA's `chunk` and `top_k` replaced, unless they are None."""
        if chunk is not None or top_k is not None:
            raise GradgateError(
                f"chunk and top_k set RWKV-X's sparse attention, so {self.family} takes neither."
            )
        return self

    def grown(self, attention_blocks: int) -> tuple[Self, dict[str, str]]:
        """The model with new attention layers, and the old name of each tensor that it copies."""
        raise GradgateError("--add-attention grows RWKV-7, but this model has attention already.")

    def as_dict(self) -> dict[str, Any]:
        """The fields, for a checkpoint and for a run's identity."""
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Read the JSON of `families.stored_config`."""
        fields = _with_tuples(stored)
        if fields.get("lora"):
            fields["lora"] = Lora(**_with_tuples(fields["lora"]))
        return cls(**fields)

    # What is derived from the family's definitions.

    @cached_property
    def layer_specs(self) -> tuple[Layer, ...]:
        if self.layer_count > MOST_LAYERS:
            raise GradgateError(
                f"A model may have {MOST_LAYERS:,} layers at most, not {self.layer_count:,}."
            )
        return tuple(map(self.layer_spec, range(self.layer_count)))

    @property
    def linears(self) -> list[Linear]:
        first = [inputs.projection] if (inputs := self.ends.layer_inputs) else []
        return first + [linear for layer in self.layer_specs for linear in layer.linears]

    @property
    def targets(self) -> tuple[str, ...]:
        """The LoRA targets, among the family's `projections`, that this model has."""
        present = {linear.target for linear in self.linears}
        return tuple(target for target in self.projections if target in present)

    @property
    def norm_offsets(self) -> dict[str, float]:
        """What is added to a norm's weight, by the names of those for which it is not 0."""
        norms = [self.ends.final_norm, *(x for layer in self.layer_specs for x in layer.norms)]
        norms += [x for attention in self.mixers(Attention) for x in attention.qk_norms]
        return {
            f"{x.module}.weight": x.offset for x in norms if isinstance(x, RmsNorm) and x.offset
        }

    def mixers(self, kind: type[AnyMixer]) -> list[AnyMixer]:
        mixers = (x.mixer for layer in self.layer_specs for x in layer.sublayers)
        return [mixer for mixer in mixers if isinstance(mixer, kind)]

    @property
    def embedding(self) -> str:
        return self.ends.embedding

    @property
    def head(self) -> str:
        return self.ends.head

    @property
    def is_tied(self) -> bool:
        return self.head == self.embedding

    @property
    def trains_base(self) -> bool:
        """Whether some or all of the model's own weights are trained."""
        return not (self.lora or self.quantize or self.frozen or self.has_state)

    @property
    def saved_modules(self) -> dict[SavedModule, str]:
        """The names of the matrices that the adapter trains whole, by their roles."""
        return {role: getattr(self, role) for role in self.lora.saved_modules} if self.lora else {}

    @property
    def dropout(self) -> float:
        """The share of its inputs that the adapter drops in training."""
        return self.lora.dropout if self.lora else 0.0

    @property
    def has_state(self) -> bool:
        return self.train_only == "state"

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer is RWKV's time-mix."""
        return bool(self.mixers(TimeMix))

    @property
    def takes_segments(self) -> bool:
        """Whether a row can be trained in segments, which only the time-mix allows."""
        return len(self.mixers(TimeMix)) == self.layer_count


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
