"""Which model a run starts from, and what of it is trained."""

from collections.abc import Callable
from dataclasses import replace

from gradgate.formats.huggingface.hub import at_revision
from gradgate.inference import row_length
from gradgate.models import Source, read_source
from gradgate.models.locations import is_gone
from gradgate.options.base import flag_of
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.tokenization.tokenizer import (
    BYTES,
    Tokenizer,
    check_fits,
    read_tokenizer,
    tokenizer_for,
)
from gradgate.training.config import TrainConfig
from gradgate.training.planning.adaptation import lora_flags, with_lora
from gradgate.training.planning.added_tokens import with_added_tokens
from gradgate.training.planning.growth import grown
from gradgate.training.presets import DEFAULT_PRESET, PRESETS, fine_tuning
from gradgate.training.settings import Settings


def plan_model(
    options: TrainConfig, resumed: bool = False, read: Callable[..., Source] = read_source
) -> tuple[Source, Tokenizer, Settings]:
    """The model, its tokenizer, and the default settings that suit it.

    No large weight is read, except the embedding and the head for an adapter's added tokens.
    """
    source, tokenizer, settings = (
        _to_tune(options.model, options, resumed, read)
        if options.model is not None
        else _from_scratch(options)
    )
    if tokens := options.add_tokens:
        source, tokenizer = with_added_tokens(source, tokenizer, tokens, options.chat_template)
    return source, tokenizer, settings


def _to_tune(
    model: str, options: TrainConfig, resumed: bool, read: Callable[..., Source]
) -> tuple[Source, Tokenizer, Settings]:
    source = trained_model(model, options, resumed, read)
    if resumed and options.tokenizer:  # the run's identity holds it to the one that it had
        check_fits(
            tokenizer := read_tokenizer(options.tokenizer, source.model_files), source.config
        )
    else:
        tokenizer = tokenizer_for(source, options.tokenizer)
    return source, tokenizer, fine_tuning(source.config, row_length(source))


def trained_model(
    model: str, options: TrainConfig, resumed: bool, read: Callable[..., Source]
) -> Source:
    """Read the model, and set it up to train what the options ask for."""
    if model in PRESETS and is_gone(model):
        raise GradgateError(f"{model} is a preset, so give it as --preset, not as --model.")
    if options.width or options.layers:
        raise GradgateError("--width and --layers resize a preset; a trained model keeps its own.")
    source = read(
        at_revision(model, options.revision),
        adapter=options.adapter,
        quantize=options.quantize,
        allow_other_base=options.allow_other_base or resumed,  # its identity holds it to its base
    )
    if options.add_attention is not None:
        if lora_flags(options) or options.train_only == "state":
            freezing = next(iter(lora_flags(options)), "--train-only state")
            raise GradgateError(f"{freezing} would leave the blocks of --add-attention untrained.")
        source = grown(source, options.add_attention)
    source = replace(source, config=with_lora(_configured(source.config, options), options))
    for name in ("train_tokens", "train_embeddings"):
        if getattr(options, name) and not source.config.lora:
            raise GradgateError(f"{flag_of(name)} goes with an adapter; add --lora-rank.")
    return source


def _configured(config: ModelConfig, options: TrainConfig) -> ModelConfig:
    """Apply the options that only some families take. The others refuse them."""
    config = config.with_moba(options.chunk, options.top_k)
    if config.has_state and options.train_only == "attention":
        raise GradgateError("This model has a learnt state, and only that can be trained further.")
    part = options.train_only or config.train_only
    return replace(config, train_only=part, segment=options.segment or 0)


def _from_scratch(options: TrainConfig) -> tuple[Source, Tokenizer, Settings]:
    others = {
        "--adapter": options.adapter,
        "--quantize": options.quantize,
        "--train-only": options.train_only,
        "--add-attention": options.add_attention,
        "--revision": options.revision,
        "--train-tokens": options.train_tokens or None,
        "--train-embeddings": options.train_embeddings or None,
    }
    given = [flag for flag, value in others.items() if value is not None]
    if freezing := given + lora_flags(options):
        raise GradgateError(f"{freezing[0]} adapts a trained model, so it needs --model.")
    preset = PRESETS[options.preset or DEFAULT_PRESET].resized(options.width, options.layers)
    tokenizer = read_tokenizer(BYTES if options.tokenizer is None else options.tokenizer)
    if preset.fixed_vocabulary:
        check_fits(tokenizer, config := preset.config)
    else:
        config = replace(preset.config, vocab_size=tokenizer.vocab_size)
    source = Source(_configured(config, options), {}, seq_len=preset.settings.seq_len)
    return source, tokenizer, preset.settings
