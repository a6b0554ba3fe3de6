"""The content of tokenizer.json files whose every rule matters to how TEXT is encoded."""

import json

import numpy as np

from tests.gradgate_.models import SPECIAL_TOKENS, byte_tokenizer

TEXT = (
    "Hello, world!  I'm sure THEY'LL pay 1234567 or 3.14159...\n\n\tdef f(x):\r\n    return x\\n "
    "café 東京 😀 <s> [PAD300] \\x00 \n"
)
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35 = WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_END = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
GPT_4O = TEKKEN.replace("]+|[^", f"]+{_END}|[^").replace(r"*|\p{N}|", rf"*{_END}|\p{{N}}{{1,3}}|")

_BOS = {"SpecialToken": {"id": SPECIAL_TOKENS[0], "type_id": 0}}
_A, _B = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
ADDS_BOS = {
    "type": "TemplateProcessing",
    "single": [_BOS, _A],
    "pair": [_BOS, _A, _B],
    "special_tokens": {
        SPECIAL_TOKENS[0]: {"id": SPECIAL_TOKENS[0], "ids": [256], "tokens": [SPECIAL_TOKENS[0]]}
    },
}


def byte_level(split, **model):
    """It has a token for every run of up to four of TEXT's bytes, so any other split shows."""
    definition = byte_tokenizer()
    vocabulary = definition["model"]["vocab"]
    letters = list(vocabulary)
    vocabulary |= {token: 256 + number for number, token in enumerate(SPECIAL_TOKENS)}
    merges = _learn(vocabulary, "".join(letters[byte] for byte in TEXT.encode()))
    level = definition["pre_tokenizer"]
    if isinstance(split, str):
        pattern = {"pattern": {"Regex": split}, "behavior": "Isolated", "invert": False}
        steps = [{"type": "Split"} | pattern, level | {"use_regex": False}]
    else:
        steps = [*split, level]
    definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    # Some tokens that no merge makes, which only `ignore_merges` can reach.
    definition["model"] |= {"merges": [m for m in merges if "".join(m) != "Ġpay"], **model}
    return definition


def sentencepiece(**parts):
    """In the layout of Llama 2's, with a BOS. TEXT's rarer letters fall back to their bytes."""
    definition = byte_tokenizer()
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    vocabulary |= {token: 256 + number for number, token in enumerate(SPECIAL_TOKENS)}
    known = "".join(c for c in f" {TEXT}" if " " <= c < "Ā").replace(" ", "▁")
    merges = _learn(vocabulary, known)
    marking = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    definition["model"] |= {"vocab": vocabulary, "merges": merges, "byte_fallback": True}
    definition["normalizer"] = {"type": "Sequence", "normalizers": marking}
    definition["decoder"] = {"type": "ByteFallback"}
    return definition | {"pre_tokenizer": None, "post_processor": ADDS_BOS} | parts


def gemmas():
    """It puts no space first, and lists a run of spaces among its added tokens."""
    definition = sentencepiece()
    split = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
    spaces = {"id": definition["model"]["vocab"]["▁▁"], "content": "▁▁", "special": False}
    definition["added_tokens"].append(definition["added_tokens"][0] | spaces)
    marking = definition["normalizer"]["normalizers"][1]
    return definition | {"normalizer": marking, "pre_tokenizer": split | {"invert": False}}


def keeping_matches(definition):
    """With its split spelt as Phi-4's and OLMo's is."""
    definition["pre_tokenizer"]["pretokenizers"][0] |= {"behavior": "Removed", "invert": True}
    return definition


def with_tokenizer(folder, definition):
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder


def _learn(vocabulary, text):
    """Add the text's short runs in a shuffled order, and return every pair that spells one."""
    runs = sorted({text[at : at + n] for n in range(1, 5) for at in range(len(text))})
    for run in np.random.default_rng(0).permutation(runs).tolist():
        vocabulary.setdefault(run, len(vocabulary))
    cuts = ([token[:at], token[at:]] for token in vocabulary for at in range(1, len(token)))
    return [cut for cut in cuts if cut[0] in vocabulary and cut[1] in vocabulary]
