"""Models worth exporting: adapters and states that matter, and short runs."""

from dataclasses import replace

import numpy as np

import gradgate
from gradgate.cli import main
from gradgate.export.options import ExportOptions
from gradgate.export.run import check_export, export_model
from gradgate.formats.huggingface.adapter import write_adapter
from gradgate.models import read_source
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.parameters import trainable_table
from tests.gradgate_.chats import messages, write_rows
from tests.gradgate_.torch_files import write_pth


def export(model, out, adapter=None, allow_other_base=False, **flags):
    source = read_source(model, adapter=adapter, allow_other_base=allow_other_base)
    check_export(options := ExportOptions(out=out, **flags))
    export_model(source, options, str(adapter or model))
    return out


def logits(source, ids, **options):
    return gradgate.load(source, backend="cpu", precision="strict", **options).logits([ids])[0]


def random_adapter(folder, model, base, lora=None, size=0.2, **changes):
    lora = lora or Lora(4, 6, model.targets)
    config, rng = replace(model, lora=lora, **changes), np.random.default_rng(1)
    weights = {name: rng.normal(0, size, p.shape) for name, p in trainable_table(config).items()}
    write_adapter(folder, config, weights, str(base))
    return folder


def trained_on_chats(folder, *flags):
    """The folder of a short run."""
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
