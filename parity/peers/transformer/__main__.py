"""Reads a workload from the command line and prints its time."""

import json
import os
import sys

from gradgate.oracle.spec.families.qwen3_5 import Qwen3_5
from gradgate.parity.bench.launch_peer import Spec
from gradgate.parity.peers import process

COMMON = ("peft", "transformers", "torch")
UNSLOTH = ("unsloth", "unsloth_zoo", "triton", *COMMON)  # it patches the others, so it is first
FLASH_QLA = ("flash_qla", "tilelang")
COMPILED = {
    "compile": (*COMMON, "triton"),
    "compile-liger": (*COMMON, "liger_kernel", "triton"),
    "torchao-tensorwise": (*COMMON, "torchao", "triton"),
    "torchao-rowwise": (*COMMON, "torchao", "triton"),
}
DECODING = "transformers-static"
PACKAGES = COMPILED | {
    DECODING: ("transformers", "accelerate", "torch", "triton"),
    "peft": COMMON,
    "peft-liger": ("liger_kernel", "triton", *COMMON),
    "unsloth": UNSLOTH,
    "unsloth-qla": (*UNSLOTH, *FLASH_QLA),
    "unsloth-fp8": (*UNSLOTH, "torchao"),
}
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "UNSLOTH_AUTO_INSTALL": "0",
    "UNSLOTH_DISABLE_STATISTICS": "1",
    "UNSLOTH_FORCE_VENDORED_FLA": "1",  # only with its own copy is a DeltaNet block one graph
}
FEW_TOKENS = 256  # up to here Unsloth waits for the host, unless it captures its blocks as graphs


def packages(spec: Spec) -> tuple[str, ...]:
    peer, config = spec["peer"], spec["config"]
    deltas = (
        ("fla", *FLASH_QLA) if (peer, config["family"]) == ("peft-liger", Qwen3_5.family) else ()
    )
    return PACKAGES[peer] + deltas + (("bitsandbytes",) if config["quantize"] else ())


def main(spec: Spec) -> None:
    os.environ.update(ENVIRONMENT)
    os.environ["UNSLOTH_GDN_BACKEND"] = "flashqla" if spec["peer"] == "unsloth-qla" else ""
    if spec["B"] * spec["T"] <= FEW_TOKENS:
        os.environ.setdefault("UNSLOTH_BLOCK_CUDAGRAPHS", "1")
    decodes = spec["peer"] == DECODING
    timing = f"{__package__}.{'static_cache' if decodes else 'timing'}"
    remedy = process.extra(
        "compiled-peers" if decodes or spec["peer"] in COMPILED else "lora-peers"
    )
    process.respond(lambda: process.answer(spec, packages(spec), timing, remedy))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m gradgate.parity.peers.transformer SPEC_JSON")
    main(json.loads(sys.argv[1]))
