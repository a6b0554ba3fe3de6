"""Pre-train models of 0.1B on 100 M tokens, and record their held-out loss against time.

    python -m scripts.loss_curves FOLDER report.json llama,adamw,fast,1e-3,0 rwkv7,muon,fp8,6e-4,0

A run is a model, an optimiser, a precision, a rate and a seed. Each is added to the report. The
text is the source code and documentation that this Python has installed, with a byte-level BPE made
from it, and is kept in FOLDER. The time is that of the steps, audits included, without evaluating.
"""

import argparse
import hashlib
import json
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import gradgate
from gradgate.gpu.runtimes import open_runtime
from gradgate.oracle.spec.families.llama import Llama
from gradgate.training.presets import PRESETS
from gradgate.training.saving.saves import Saves

SUFFIXES = (".py", ".h", ".hpp", ".md", ".rst")
FILE_BYTES = range(1_000, 200_000)  # longer ones are mostly generated
TEXT_BYTES, TOKENIZER_BYTES = 420_000_000, 20_000_000
LEAST_BYTES = 380_000_000  # with fewer, a run might read the text more than once
VOCABULARY = 16_384
SIZES = {"steps": 3072, "batch_size": 32, "seq_len": 1024, "warmup_steps": 150}
SIZES |= {"eval_every": 128, "held_out_tokens": 1 << 19}
MODELS = {
    "llama": replace(PRESETS["llama-small"], config=Llama(VOCABULARY, 768, 2048, 12, 12, 4, 64)),
    "rwkv7": replace(PRESETS["rwkv7-0.1b"], fixed_vocabulary=False),
}


def installed_texts() -> Iterator[str]:
    """Each distinct file once, in an order that its path decides."""
    roots = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")}
    files = (x for root in roots for x in root.rglob("*") if x.suffix in SUFFIXES)
    seen = set[str]()
    for file in sorted(files, key=lambda x: hashlib.sha256(bytes(x)).digest()):
        with suppress(OSError, UnicodeError):
            if file.stat().st_size in FILE_BYTES and (text := file.read_text("utf-8")) not in seen:
                seen.add(text)
                yield text


def take(texts: Iterator[str], size: int) -> list[str]:
    taken: list[str] = []
    while size > 0 and (text := next(texts, None)):
        taken.append(text)
        size -= len(text)
    return taken


def write_corpus(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    documents = take(installed_texts(), TEXT_BYTES)
    if (short := LEAST_BYTES - sum(map(len, documents))) > 0:
        raise SystemExit(f"This Python lacks {short:,} characters of text. Install more packages.")
    with (folder / "text.jsonl").open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in documents)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(  # type: ignore[no-untyped-call]
        vocab_size=VOCABULARY, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"]
    )
    tokenizer.train_from_iterator(take(iter(documents), TOKENIZER_BYTES), trainer)
    tokenizer.save(str(folder / "tokenizer.json"))


def corpus_digest(folder: Path) -> str:
    files = (folder / name for name in ("text.jsonl", "tokenizer.json"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def run(folder: Path, name: str, backend: str) -> dict[str, Any]:
    model, optimizer, precision, lr, seed = name.split(",")
    options = {"optimizer": optimizer, "precision": precision, "lr": float(lr), "seed": int(seed)}
    files = {"data": folder / "text.jsonl", "tokenizer": folder / "tokenizer.json"}
    files["out"] = folder / "run"
    shutil.rmtree(files["out"], ignore_errors=True)
    with (
        patch.dict(PRESETS, {"llama-small": MODELS[model]}),
        patch.object(Saves, "is_beaten_by", return_value=False),  # nobody needs the checkpoints
    ):
        others = {"preset": "llama-small", "backend": backend, "save_every": SIZES["steps"]}
        metrics = gradgate.train(**options, **files, **SIZES, **others).metrics
    seconds, curve = 0.0, []
    for step in metrics:
        seconds += step["tokens"] / step["tokens_per_s"]
        if loss := step.get("held_out_loss"):
            curve.append([round(seconds, 2), round(loss, 5)])
    tokens, device = sum(step["tokens"] for step in metrics), open_runtime(backend).device
    return {"model": model, **options, "device": device, "tokens": tokens, "curve": curve}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("report", type=Path)
    parser.add_argument("runs", nargs="*")
    parser.add_argument("--backend", default="cuda")
    arguments = parser.parse_args()
    folder, report = arguments.folder, arguments.report
    if not (folder / "tokenizer.json").exists():
        write_corpus(folder)
    corpus = corpus_digest(folder)
    for name in arguments.runs:
        done = json.loads(report.read_text("utf-8")) if report.exists() else {}
        if any(x.get("corpus", corpus) != corpus for x in done.values()):
            raise SystemExit(f"The runs in {report} had another corpus. Name a new report.")
        done[name] = run(folder, name, arguments.backend) | {"corpus": corpus}
        lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(x)}" for key, x in done.items())
        report.write_text(f"{{\n{lines}\n}}\n", "utf-8")


if __name__ == "__main__":
    main()
