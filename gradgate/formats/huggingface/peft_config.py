"""`adapter_config.json`. What gradgate does not compute is refused by name."""

import re

from gradgate.formats.huggingface.saved_modules import MODULES, TYING
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.parameters import adapted_linears, token_rows, trained_tokens

_READ = {"peft_type", "task_type", "r", "lora_alpha", "use_rslora", "bias", "init_lora_weights"}
_READ |= {"lora_dropout", MODULES, TYING}
_TOKENS = "trainable_token_indices"
_TARGETS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
# These describe the training, or act only with an option that is refused. peft itself turns
# fan_in_fan_out off for the layers of these models.
_WITHOUT_EFFECT = {
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
}
_FEATURES = {
    "use_dora": "DoRA",
    "rank_pattern": "ranks that differ between modules",
    "alpha_pattern": "alphas that differ between modules",
    "lora_bias": "an adapter's biases",
}
# The others, such as PiSSA, OLoRA and LoftQ, change the base or the forward pass.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")


def refuse_features(fields: Fields) -> None:
    if fields.need("peft_type", str) != "LORA":
        fields.refuse("peft_type", "gradgate computes only LORA")
    if fields.get("task_type", str, "CAUSAL_LM") != "CAUSAL_LM":
        fields.refuse("task_type", "gradgate computes only CAUSAL_LM")
    if fields.get("bias", str, "none") != "none":
        fields.refuse("bias", "gradgate does not train biases beside an adapter")
    if fields.values.get("init_lora_weights") not in _PLAIN_STARTS:
        fields.refuse("init_lora_weights", "gradgate computes only LoRA on an unchanged base")
    for key, value in fields.values.items():
        if value and key not in _READ | _TARGETS | _WITHOUT_EFFECT | {_TOKENS}:
            fields.refuse(key, f"gradgate does not compute {_FEATURES.get(key, 'that option')}")
    if fields.values.get("layers_to_transform") not in (None, []):
        fields.refuse("layers_to_transform", "gradgate adapts all layers alike")


def read_lora(fields: Fields, model: ModelConfig) -> Lora:
    """The defaults are peft's."""
    with fields.blamed():
        return Lora(
            rank=fields.get("r", int, 8),
            alpha=fields.get("lora_alpha", float, 8),
            targets=_targets(fields, model),
            rank_stabilized=fields.get("use_rslora", bool, False),
            tokens=_tokens(fields, model),
            dropout=fields.get("lora_dropout", float, 0.0),
        )


def short_name(path: str) -> str:
    """What peft's users call a projection: "q_proj", but RWKV's whole "att.key"."""
    return re.sub(r".*\.(?=\w+_proj)", "", path)


def target_modules(config: ModelConfig, has_towers: bool) -> list[str] | str:
    """`target_modules`: how the names end. Towers have such names too, so then it is a pattern."""
    linears = adapted_linears(config)
    if has_towers:
        patterns = (re.sub(r"\d+", r"\\d+", re.escape(x.module)) for x in linears)
        return "|".join(dict.fromkeys(patterns))
    adapted = {x.target for x in linears}
    return [short_name(path) for name, path in config.projections.items() if name in adapted]


def token_indices(config: ModelConfig) -> dict[str, list[int]]:
    """`trainable_token_indices`: the tokens by the module that has their rows."""
    return {name.removesuffix(".weight"): trained_tokens(config) for name in token_rows(config)}


def _tokens(fields: Fields, model: ModelConfig) -> tuple[int, ...]:
    """A plain list is the embedding's. The keys of an object give how the modules' names end."""
    if not (value := fields.values.get(_TOKENS)):
        return ()
    modules = [name.removesuffix(".weight") for name in (model.embedding, model.head)]
    given = value if isinstance(value, dict) else {modules[0]: value}
    tokens = next(iter(given.values()))
    if not (isinstance(tokens, list) and all(type(token) is int for token in tokens)):
        fields.refuse(_TOKENS, "it must list the ids of tokens")
    covered = all(module.endswith(tuple(given)) for module in modules)
    if not covered or any(other != tokens for other in given.values()):
        fields.refuse(_TOKENS, "gradgate trains the same rows of the embedding and the head")
    return tuple(tokens)


def _targets(fields: Fields, model: ModelConfig) -> tuple[str, ...]:
    wanted, excluded = _pattern(fields, "target_modules"), _pattern(fields, "exclude_modules")

    def adapted(module: str) -> bool:
        chosen = re.fullmatch(wanted or r".*\.[qv]_proj", module)
        return bool(chosen and not re.fullmatch(excluded, module))

    for module in ("lm_head", model.embedding.removesuffix(".weight")):
        if adapted(module):
            raise GradgateError(
                f"{fields.origin} has {module} among its target_modules, but gradgate adapts "
                "neither the head nor the embedding."
            )
    targets = []
    for name in model.targets:
        path = model.projections[name]
        layers = [adapted(linear.module) for linear in model.linears if linear.target == name]
        if all(layers):
            targets.append(name)
        elif any(layers):
            raise GradgateError(
                f"{fields.origin} has {path} among its target_modules in only some layers, but "
                "gradgate adapts all layers alike."
            )
    if not targets:
        fields.refuse("target_modules", "that matches none of the model's projections")
    return tuple(targets)


def _pattern(fields: Fields, key: str) -> str:
    """A regular expression for whole module names. A list gives how the names end."""
    value = fields.values.get(key)
    if not isinstance(value, str):
        return "|".join(rf"(.*\.)?{re.escape(end)}" for end in fields.get(key, list, []))
    if value.lower() == "all-linear":
        return r".*(_proj|per_layer_|\.(att|ffn)\.).*"
    try:
        re.compile(value)
    except (re.error, OverflowError, RecursionError) as error:
        fields.refuse(key, f"that is not a regular expression ({error})")
    return value
