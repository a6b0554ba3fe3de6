"""A task's `generation_kwargs` as gradgate's options."""

from collections.abc import Mapping
from typing import Any

from gradgate.formats.huggingface.tokenizer_config import (
    GENERATION_CONFIG,
    ModelFiles,
    model_file_fields,
)
from gradgate.oracle.spec.errors import GradgateError

_OPTIONS = {
    "max_gen_toks": "tokens",
    "top_k": "sample_top_k",
    **{name: name for name in ("temperature", "top_p", "min_p")},
    **{f"{kind}_penalty": f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")},
}
_TRANSFORMERS = {"top_p": 1.0, "top_k": 50}  # where neither the task nor the model says


def sampling_options(settings: Mapping[str, Any], model_files: ModelFiles) -> dict[str, Any]:
    """Translate what the harness has normalised, but for `until`. No temperature means greedy."""
    own = model_file_fields(model_files, GENERATION_CONFIG).values
    defaults = {key: value for key, value in _TRANSFORMERS.items() if own.get(key) is None}
    options = {}
    for key, value in {"temperature": 0.0, **defaults, **settings}.items():
        if key in _OPTIONS:
            options[_OPTIONS[key]] = value
        elif key not in ("until", "do_sample") and (key, value) != ("num_beams", 1):
            raise GradgateError(f"A task generates with {key}={value!r}, which gradgate cannot.")
    return options
