"""Small tokenizers with each family's control tokens, and its way of splitting text."""

import json
import random
from typing import NamedTuple

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from tests.gradgate_.tokenizer_files import TEKKEN, WORDS

SCRAPS = [
    *("Hello", "there", "model", "user", "42", "naïve", "cafe\u0301", "日本語", "😀", ".", '"'),
    *(" ", " ", "  ", "\n", "\n\n", "\t", "{{ 7 }}", "<b>", "<|", "~"),
]


class Family(NamedTuple):
    """Tokens are parted by spaces. `strips` is the side on which they swallow white space."""

    model_type: str
    tokenizer_class: str
    kind: str
    named: str  # the eos_token, and the bos_token if there is one
    special: str
    plain: str = ""
    strips: str = ""


_GEMMAS = "\n \n\n \t ▁▁ <b> " + " ".join(f"<unused{n}>" for n in range(300))
_MISTRALS = (
    "[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] "
    "[TOOL_CALLS]"
)
_PHIS = "<|assistant|> <|end|> <|user|> <|system|>"
_CHATML = "<|im_start|> <|im_end|>"
_FAST = "PreTrainedTokenizerFast"

FAMILIES = {
    "qwen3_5": Family(
        *("qwen3_5", "Qwen2Tokenizer", "nfc", "<|im_end|>", f"<|endoftext|> {_CHATML}"),
        "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>",
    ),
    "gemma3": Family(
        *("gemma3_text", "GemmaTokenizer", "gemma", "<eos> <bos>"),
        "<pad> <mask> <start_of_turn> <end_of_turn> <start_of_image>",
        _GEMMAS,
    ),
    "gemma4": Family(
        *("gemma4", "GemmaTokenizer", "gemma", "<eos> <bos>"),
        "<pad> <mask> <|turn> <turn|> <|channel> <channel|> <|think|> <|tool> <tool|> <|tool_call> "
        '<tool_call|> <|tool_response> <tool_response|> <|"|>',
    ),
    "mistral_v1": Family("mistral", "LlamaTokenizer", "metaspace", "</s> <s>", "<unk>"),
    "mistral_v3": Family("mistral", "LlamaTokenizer", "metaspace", "</s> <s>", _MISTRALS),
    "tekken": Family(
        *("ministral3", _FAST, "tekken", "</s> <s>"),
        f"{_MISTRALS} [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID] [THINK] "
        "[/THINK] [MODEL_SETTINGS] [/MODEL_SETTINGS]",
    ),
    "phi3": Family("phi3", "LlamaTokenizer", "prepend", "<|endoftext|>", _PHIS, strips="r"),
    "phi4": Family(
        "phi3", "GPT2Tokenizer", "bytes", "<|im_end|>", f"{_CHATML} <|im_sep|>", strips="lr"
    ),
    "phi4_mini": Family(
        "phi3", "GPT2Tokenizer", "bytes", "<|endoftext|>", _PHIS, "<|tool|> <|/tool|>", "r"
    ),
    "olmo3": Family(
        *("olmo3", "GPT2Tokenizer", "bytes", "<|endoftext|>", _CHATML),
        "<functions> </functions> <function_calls> </function_calls>",
    ),
}


def write_family(folder, family):
    """Write the family's tokenizer.json, tokenizer_config.json and config.json."""
    tokenizer = _trained(family.kind)
    named = dict(zip(("eos_token", "bos_token"), family.named.split(), strict=False))
    sides = {"lstrip": "l" in family.strips, "rstrip": "r" in family.strips, "normalized": False}
    for tokens, special in ((f"{family.named} {family.special}", True), (family.plain, False)):
        listed = filter(None, tokens.split(" "))
        tokenizer.add_tokens([AddedToken(token, special=special, **sides) for token in listed])
    if bos := named.get("bos_token"):
        start = [(bos, tokenizer.token_to_id(bos))]
        tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", None, start)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": family.tokenizer_class, **named}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": family.model_type}))
    return folder


def _trained(kind):
    tokenizer, mark = Tokenizer(models.BPE()), normalizers.Replace(" ", "▁")
    if is_byte_level := kind in ("bytes", "nfc", "tekken"):
        words = pre_tokenizers.Split(Regex(TEKKEN if kind == "tekken" else WORDS), "isolated")
        letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
        tokenizer.normalizer = normalizers.NFC() if kind == "nfc" else None
        tokenizer.decoder, alphabet = decoders.ByteLevel(), letters.alphabet()
    else:
        if kind == "metaspace":
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            steps = [normalizers.Prepend("▁")] * (kind == "prepend")
            tokenizer.normalizer = normalizers.Sequence([*steps, mark])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder, alphabet = decoders.Sequence(steps), [*map(chr, range(33, 127))]

    rng, scraps = random.Random(0), [s for s in SCRAPS if s.isascii() or is_byte_level]
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 120, initial_alphabet=alphabet, special_tokens=["<unk>"]
    )
    tokenizer.train_from_iterator(("".join(rng.choices(scraps, k=4)) for _ in range(500)), trainer)
    if is_byte_level:
        return tokenizer
    values = json.loads(tokenizer.to_str())
    vocabulary = values["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    values["model"]["byte_fallback"] = True
    return Tokenizer.from_str(json.dumps(values))
