"""Models worth exporting: adapters that matter, and tokenizers whose every rule does."""

import json
from dataclasses import replace

import numpy as np

import gradgate
from gradgate.cli import main
from gradgate.export.request import Request
from gradgate.export.run import run_export
from gradgate.formats.adapter import write_adapter
from oracle.spec.parameters import trainable_table
from oracle.spec.tuning import Lora
from tests.gradgate_.chats import messages, write_rows
from tests.gradgate_.models import SPECIAL_TOKENS, byte_tokenizer
from tests.gradgate_.torch_files import write_pth

TEXT = (
    "Hello, world!  I'm sure THEY'LL pay 1234567 or 3.14159...\n\n\tdef f(x):\r\n    return x\\n "
    "café 東京 😀 <s> [PAD300] \\x00 \n"
)
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def export(model, out, adapter=None, **flags):
    run_export(Request(str(model), out, adapter and str(adapter), **flags))
    return out


def logits(source, ids, **options):
    return gradgate.load(source, backend="cpu", precision="strict", **options).logits([ids])[0]


def random_adapter(folder, model, base, lora=None, size=0.2, **changes):
    lora = lora or Lora(4, 6, tuple(model.projections))
    config, rng = replace(model, lora=lora, **changes), np.random.default_rng(1)
    weights = {name: rng.normal(0, size, p.shape) for name, p in trainable_table(config).items()}
    write_adapter(folder, config, weights, str(base))
    return folder


def trained_on_chats(folder, *flags):
    """-> the folder of a short run."""
    rows = ({"messages": messages("user", f"{n} + 1?", "assistant", f"{n + 1}")} for n in range(8))
    data, run = write_rows(folder / "chats.jsonl", *rows), folder / "run"
    sizes = ("--steps", 3, "--batch-size", 2, "--seq-len", 64, "--lr", 1e-2, "--warmup-steps", 0)
    arguments = ("train", "--backend", "cpu", "--data", data, "--out", run, *sizes, *flags)
    assert main([str(argument) for argument in arguments]) == 0
    return run


def random_state(path, model):
    """Not symmetric, so that its two axes cannot be mistaken."""
    rng, table = np.random.default_rng(2), trainable_table(replace(model, train_only="state"))
    return write_pth(path, {n: rng.normal(0, 1, p.shape).astype("f4") for n, p in table.items()})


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
    return definition | {"pre_tokenizer": None, "post_processor": _ADDS_BOS} | parts


def with_tokenizer(folder, definition):
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder


def _learn(vocabulary, text):
    """Add the text's short runs in a shuffled order -> every pair that spells one."""
    runs = sorted({text[at : at + n] for n in range(1, 5) for at in range(len(text))})
    for run in np.random.default_rng(0).permutation(runs).tolist():
        vocabulary.setdefault(run, len(vocabulary))
    cuts = ([token[:at], token[at:]] for token in vocabulary for at in range(1, len(token)))
    return [cut for cut in cuts if cut[0] in vocabulary and cut[1] in vocabulary]


_BOS = {"SpecialToken": {"id": SPECIAL_TOKENS[0], "type_id": 0}}
_A, _B = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
_ADDS_BOS = {
    "type": "TemplateProcessing",
    "single": [_BOS, _A],
    "pair": [_BOS, _A, _B],
    "special_tokens": {
        SPECIAL_TOKENS[0]: {"id": SPECIAL_TOKENS[0], "ids": [256], "tokens": [SPECIAL_TOKENS[0]]}
    },
}
