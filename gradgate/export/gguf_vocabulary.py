"""A tokenizer as GGUF's keys.

The file cannot describe how text is split. It names one of llama.cpp's built-in ways, so a
tokenizer.json must be recognised as one of those, or llama.cpp would feed the model other tokens.
`gguf.vocab` does not do that, and reads only a folder's files, which a checkpoint does not have.
"""

import json
import re
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

from gguf import TokenType

from gradgate.export.text_side import TextSide
from gradgate.oracle.spec.errors import GradgateError
from gradgate.tokenization.tokenizer import BYTES
from gradgate.tokenization.world import WORLD, world_vocabulary

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MARKED_WORDS = (  # Qwen3.5's, in which combining marks belong to their letters
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+END|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*END"
    r"|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN = _CASED_WORDS.replace("END", "").replace("DIGITS", r"\p{N}")  # Mistral's, since Nemo
_GPT_4O = _CASED_WORDS.replace("END", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?").replace(
    "DIGITS", r"\p{N}{1,3}"
)
# llama.cpp's names, by the steps that split a text and whether a known word skips the merges.
_SPLITS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}"), "bytes"), False): "qwen2",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), False): "smaug-bpe",
    ((_TEKKEN, "bytes"), True): "tekken",
    ((_MARKED_WORDS, "bytes"), False): "qwen35",
    ((_GPT_4O, "bytes"), False): "gpt-4o",
}
_SPACE = "▁"  # SentencePiece's
_SPACES_MARKED = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_SPACE_FIRST = {"type": "Prepend", "prepend": _SPACE}
# Gemma 4's special tokens that llama.cpp must print, to parse reasoning and tool calls.
_SHOWN = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_ESCAPED = re.compile(rb"[^ -~]|\\")  # all but printable ASCII, and the backslash


def vocabulary_keys(text: TextSide, size: int) -> dict[str, Any]:
    """The tokenizer's GGUF keys. The model's vocabulary `size` may exceed its tokens."""
    tokenizer = text.tokenizer
    if tokenizer.definition == BYTES:
        keys = _longest_match({byte: bytes([byte]) for byte in range(256)}, size)
    elif tokenizer.definition == WORLD:
        keys = _longest_match(world_vocabulary(), size)
        for added, number in tokenizer.added.items():  # which llama.cpp then looks for first
            is_hidden = added in tokenizer.special and added not in _SHOWN
            keys["tokens"][number] = added.replace("\\", r"\x5c")
            keys["token_type"][number] = TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
    else:
        keys = _bpe(json.loads(tokenizer.definition), text, size)
    keys |= _token_ids(text, size)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _token_ids(text: TextSide, size: int) -> dict[str, Any]:
    tokenizer = text.tokenizer
    if len(tokenizer.start_of_text) > 1:
        _refuse("it puts several tokens before a text")
    stops = [token for token in text.stop_ids if 0 <= token < size]
    if unnamed := [*text.stop_texts, *tokenizer.spell(stops[3:])]:  # it has keys for three tokens
        warnings.warn(
            f"GGUF cannot say that a reply also ends at {' or '.join(map(repr, unnamed))}; tell "
            "llama.cpp to stop there.",
            stacklevel=2,
        )
    ids = dict(zip(("eos", "eot", "eom"), stops, strict=False))
    for key, name in {"bos": "bos", "unknown": "unk", "padding": "pad"}.items():
        if (token := tokenizer.special.get(text.tokens.get(f"{name}_token", ""))) is not None:
            ids[key] = token
    if start := tokenizer.start_of_text or ([] if "bos" in ids else stops):
        ids["bos"] = start[0]  # or llama.cpp would take an ordinary token for it
    framing = {"add_bos_token": bool(tokenizer.start_of_text), "add_eos_token": False}
    return {f"{key}_token_id": token for key, token in ids.items()} | framing


def _longest_match(tokens: Mapping[int, bytes], size: int) -> dict[str, Any]:
    """The keys of RWKV's tokenizer. It matches unused tokens too, so they start with 0xFF."""
    spelt = (tokens.get(number) or b"\xff[PAD%d]" % number for number in range(size))
    escaped = (_ESCAPED.sub(lambda found: rb"\x%02x" % ord(found[0]), token) for token in spelt)
    kinds = [TokenType.NORMAL if number in tokens else TokenType.UNUSED for number in range(size)]
    return {"model": "rwkv", "tokens": [token.decode() for token in escaped], "token_type": kinds}


def _bpe(definition: dict[str, Any], text: TextSide, size: int) -> dict[str, Any]:
    model = definition["model"]
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        _refuse(f"it is {model.get('type', 'of another kind')}, not BPE")
    if any(map(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))):
        _refuse("its BPE has dropout, or marks for parts of words")
    merges = [tuple(m.split(" ") if isinstance(m, str) else m) for m in model["merges"]]
    tokens = {number: (token, TokenType.NORMAL) for token, number in model["vocab"].items()}
    if model.get("byte_fallback"):
        keys = _sentencepiece(definition, merges, tokens, size)
    else:
        # llama.cpp needs at least one merge. No text is spelt in these letters.
        listed = [" ".join(pair) for pair in merges or [(_SPACE, _SPACE)]]
        keys = {"model": "gpt2", "pre": _split_name(definition), "merges": listed}

    all_added = [*text.added_tokens, *(definition.get("added_tokens") or ())]
    for added in {token["content"]: token for token in all_added}.values():  # the later counts
        if any(map(added.get, ("lstrip", "rstrip", "single_word"))):
            warnings.warn(f"GGUF cannot say how {added['content']} treats spaces.", stacklevel=2)
        number = added["id"] if "id" in added else int(text.tokenizer.encode(added["content"])[-1])
        content = added["content"]
        if added.get("special") and content not in _SHOWN:
            tokens[number] = content, TokenType.CONTROL
        elif not (_SPACE in content and number in tokens):  # or it would be printed with its marks
            tokens[number] = content, TokenType.USER_DEFINED
    rows = [tokens.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(size)]
    return keys | {"tokens": [row[0] for row in rows], "token_type": [row[1] for row in rows]}


def _split_name(definition: dict[str, Any]) -> str:
    """llama.cpp's name for how this tokenizer splits a text."""
    # llama.cpp does not normalise, but nearly all text is in NFC as it is.
    if _steps(definition, "normalizer") not in ([], [{"type": "NFC"}]):
        _refuse("it normalises text")
    steps = tuple(map(_split_step, _steps(definition, "pre_tokenizer")))
    if (key := (steps, bool(definition["model"].get("ignore_merges")))) not in _SPLITS:
        _refuse(
            "it splits text unlike those of GPT-2, SmolLM, Qwen, Llama 3, Mistral, Phi and OLMo"
        )
    if _TEKKEN in steps or _GPT_4O in steps:
        warnings.warn(
            "llama.cpp splits words at combining marks, and not at capitals outside ASCII. This "
            "tokenizer does the opposite, so tokens can differ there.",
            stacklevel=2,
        )
    return _SPLITS[key]


def _split_step(step: dict[str, Any]) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "gpt-2" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": r}}:
            return str(r)
        case {"type": "Split", "behavior": "Removed", "invert": True, "pattern": {"Regex": r}}:
            return str(r)  # the same, since each known pattern matches every character
    return None


def _sentencepiece(
    definition: dict[str, Any], merges: list[tuple[str, ...]], tokens: dict[int, Any], size: int
) -> dict[str, Any]:
    """The keys of SentencePiece, which merges any pair that spells a token, best score first."""
    match _steps(definition, "normalizer"), _steps(definition, "pre_tokenizer"):
        case steps, [] if steps in ([_SPACE_FIRST, _SPACES_MARKED], [_SPACES_MARKED]):
            prefixed = _SPACE_FIRST in steps
        case steps, [{"type": "Split", "pattern": {"String": " "}, "invert": False}] if steps == [
            _SPACES_MARKED
        ]:
            prefixed = False  # Gemma's, which splits at spaces when none is left
        case [], [{"type": "Metaspace", "replacement": "▁", "split": False} as step]:
            if prefixed := step.get("prepend_scheme") != "never":
                warnings.warn(
                    "llama.cpp starts a text, and each part of it after a special token, with an "
                    "added space. This tokenizer does not always, so tokens can differ there.",
                    stacklevel=2,
                )
        case _:
            _refuse("it marks spaces unlike those of SentencePiece")
    ids, pairs = definition["model"]["vocab"], set(merges)
    for token in ids:
        cuts = ((token[:at], token[at:]) for at in range(1, len(token)))
        if any(cut not in pairs and cut[0] in ids and cut[1] in ids for cut in cuts):
            _refuse(f"unlike SentencePiece it does not merge all pairs that spell {token!r}")
        if _BYTE_TOKEN.fullmatch(token):
            tokens[ids[token]] = token, TokenType.BYTE
    scores = [0.0] * size
    for rank, pair in reversed(list(enumerate(merges, 1))):
        scores[ids["".join(pair)]] = -float(rank)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefixed}


def _steps(definition: dict[str, Any], stage: str) -> list[dict[str, Any]]:
    if not (step := definition.get(stage)):
        return []
    return step[stage.replace("_", "") + "s"] if step.get("type") == "Sequence" else [step]


def _refuse(reason: str) -> NoReturn:
    raise GradgateError(f"GGUF cannot describe this model's tokenizer, as {reason}; export as hf.")
