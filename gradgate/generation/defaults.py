"""Filling in the sampling options that were not given, from the model's generation_config.json."""

from dataclasses import fields
from typing import Any

from gradgate.formats.huggingface.tokenizer_config import (
    GENERATION_CONFIG,
    ModelFiles,
    model_file_fields,
)
from gradgate.options.base import checked, flag_of
from gradgate.options.inference import TEMPERATURE, TOP_P, GenerateOptions
from gradgate.oracle.spec.errors import GradgateError

# Each option's key in the file. The first four shape the distribution, and so need sampling.
_SHAPING = {"temperature": "temperature", "top_p": "top_p", "sample_top_k": "top_k"}
_SHAPING |= {"min_p": "min_p"}
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_KEYS = _SHAPING | {name: name for name in _PENALTIES} | {"stop": "stop_strings"}
_OURS = {"temperature": TEMPERATURE, "top_p": TOP_P}
_TRANSFORMERS = {"temperature": 1.0, "top_p": 1.0, "sample_top_k": 50}


def with_defaults(options: GenerateOptions, model_files: ModelFiles) -> GenerateOptions:
    """The options with the model's own settings for those not given, or else with gradgate's.

    transformers leaves a value out of the file if it is its default, so `do_sample: true` brings
    those defaults. `do_sample: false` means greedy, unless an option asks for sampling.
    """
    config, given = model_file_fields(model_files, GENERATION_CONFIG), vars(options)
    do_sample = config.get("do_sample", bool)
    defaults: dict[str, Any] = dict(_TRANSFORMERS if do_sample else _OURS)
    keys = {name: key for name, key in _KEYS.items() if name not in given}
    if do_sample is False and options.samples == 1 and not given.keys() & _SHAPING:
        defaults["temperature"] = 0.0
        keys = {name: key for name, key in keys.items() if name not in _SHAPING}
    hints = {field.name: field.type for field in fields(options)}
    for name, key in keys.items():
        if (value := config.values.get(key)) is not None:
            try:
                defaults[name] = checked(f"{key} in its {GENERATION_CONFIG}", hints[name], value)
            except GradgateError as error:
                raise GradgateError(
                    f"The model cannot be sampled as it is: {str(error).removesuffix('.')}; "
                    f"mend that, or give {flag_of(name)}."
                ) from None
    return GenerateOptions(**defaults | given)
