"""Which model a run starts from, and what of it is trained."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gradgate.formats.huggingface.hub import at_revision
from gradgate.models import Source, read_source, with_attention
from gradgate.models.places import is_gone
from gradgate.oracle.spec.config import ModelConfig, Part, RwkvConfig
from gradgate.oracle.spec.errors import GradgateError, check_choice, check_positive
from gradgate.tokenization.tokenizer import (
    BYTES,
    Tokenizer,
    check_fits,
    read_tokenizer,
    tokenizer_for,
)
from gradgate.training.planning.adaptation import LoraFlags
from gradgate.training.planning.growth import grown
from gradgate.training.presets import DEFAULT_PRESET, PRESETS, fine_tuning
from gradgate.training.settings import Settings


@dataclass(frozen=True)
class ModelFlags:
    """The flags of `gradgate train` that choose the model and what of it is trained.

    Two fields are no flags: whether the run has `begun`, and then which `tokens` have rows.
    """

    preset: str | None = None
    model: str | None = None
    adapter: str | None = None
    quantize: str | None = None
    lora: LoraFlags = LoraFlags()  # noqa: RUF009, as it is frozen
    tokenizer: str | None = None
    chunk: int | None = None
    top_k: int | None = None
    recompute: bool = False
    memory_limit: float | None = None  # GiB
    train_only: Part | None = None
    add_attention: int | None = None
    segment: int | None = None
    revision: str | None = None
    allow_other_base: bool = False
    train_tokens: bool | None = None
    begun: bool = False
    tokens: tuple[int, ...] = ()


def plan_model(
    flags: ModelFlags, read: Callable[..., Source] = read_source
) -> tuple[Source, Tokenizer, Settings]:
    """The model, its tokenizer, and the default settings that suit it. No large weight is read."""
    if flags.preset is not None and flags.model is not None:
        raise GradgateError("Give either --preset or --model, not both.")
    if flags.memory_limit is not None:
        check_positive("--memory-limit", flags.memory_limit)
    if flags.model is None:
        return _from_scratch(flags)
    if flags.model in PRESETS and is_gone(flags.model):
        raise GradgateError(f"{flags.model} is a preset, so give it as --preset, not as --model.")
    source = read(
        at_revision(flags.model, flags.revision),
        adapter=flags.adapter,
        quantize=flags.quantize,
        allow_other_base=flags.allow_other_base,
    )
    return _from_trained(source, flags)


def _from_trained(source: Source, flags: ModelFlags) -> tuple[Source, Tokenizer, Settings]:
    if flags.add_attention is not None:
        if flags.lora.named or flags.train_only == "state":
            freezing = next(iter(flags.lora.named), "--train-only state")
            raise GradgateError(f"{freezing} would leave the blocks of --add-attention untrained.")
        source = grown(source, flags.add_attention)
    source = replace(source, config=flags.lora.applied_to(_with_rwkv_flags(source.config, flags)))
    if flags.train_tokens and not source.config.lora:
        raise GradgateError("--train-tokens goes with an adapter; add --lora-rank.")
    if flags.begun and flags.tokenizer:  # the run's identity holds it to the one that it had
        check_fits(tokenizer := read_tokenizer(flags.tokenizer, source.companions), source.config)
    else:
        tokenizer = tokenizer_for(source, flags.tokenizer)
    return source, tokenizer, fine_tuning(source.config)


def _with_rwkv_flags(config: ModelConfig, flags: ModelFlags) -> ModelConfig:
    """A transformer refuses each of them."""
    config = with_attention(config, flags.chunk, flags.top_k)
    if not isinstance(config, RwkvConfig):
        for flag, value in {"--train-only": flags.train_only, "--segment": flags.segment}.items():
            if value is not None:
                raise GradgateError(f"{flag} is for RWKV, so a {config.family} does not take it.")
        return config
    if config.has_state and flags.train_only == "attention":
        raise GradgateError("This model has a learnt state, and only that can be trained further.")
    part = flags.train_only or config.train_only
    return replace(config, train_only=part, segment=flags.segment or 0)


def _from_scratch(flags: ModelFlags) -> tuple[Source, Tokenizer, Settings]:
    others = {
        "--adapter": flags.adapter,
        "--quantize": flags.quantize,
        "--train-only": flags.train_only,
        "--add-attention": flags.add_attention,
        "--revision": flags.revision,
        "--train-tokens": flags.train_tokens or None,
    }
    if freezing := [flag for flag, value in others.items() if value is not None] + flags.lora.named:
        raise GradgateError(f"{freezing[0]} adapts a trained model, so it needs --model.")
    name = DEFAULT_PRESET if flags.preset is None else flags.preset
    check_choice("--preset", name, tuple(PRESETS))
    preset = PRESETS[name]
    tokenizer = read_tokenizer(BYTES if flags.tokenizer is None else flags.tokenizer)
    if preset.fixed_vocabulary:
        check_fits(tokenizer, config := preset.config)
    else:
        config = replace(preset.config, vocab_size=tokenizer.vocab_size)
    config = _with_rwkv_flags(config, flags)
    return Source(config, {}, seq_len=preset.settings.seq_len), tokenizer, preset.settings
