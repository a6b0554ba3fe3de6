"""The options that several commands take."""

from pathlib import Path
from typing import Annotated, Literal

from gradgate.backends import BackendName
from gradgate.options.base import Option
from gradgate.oracle.spec.config import Precision, Quantization

MODELS = "a Hugging Face folder or name, a run's folder, a checkpoint or a .pth file"
ADAPTERS = "a PEFT adapter, a run or checkpoint of one, entrenar's JSON or an RWKV state"
FILES = "A file, folder, quoted glob or hf:OWNER/NAME[/SUBSET][:SPLIT]"

# The groups of `train`'s options.
RUN, DATA, MODEL, TUNING = "Run", "Data", "Model", "What is trained (LoRA, QLoRA)"
STEPS, OPTIMIZER, EVALUATING = "Steps", "Optimiser", "Evaluating"
MONITORING, DEVICE, RWKV_X = "Saving and watching", "Device", "RWKV-X"

ModelOption = Annotated[str, Option(f"The model: {MODELS}.", metavar="SOURCE")]
AdapterOption = Annotated[
    str | None, Option(f"Apply this to the model: {ADAPTERS}.", metavar="SOURCE")
]
RevisionOption = Annotated[
    str | None,
    Option("The branch, tag or commit of a --model on the Hub. Default: main.", MODEL, "NAME"),
]
OtherBaseOption = Annotated[
    bool, Option("Apply --adapter although it was trained on another model.", TUNING)
]
QuantizeOption = Annotated[
    Literal[Quantization, "none"] | None,
    Option(
        "Hold the model's projections frozen in 4 bits, as QLoRA does. nf4-double quantises "
        "their scales too. Default: as an adapter was trained.",
        TUNING,
    ),
]
ChatTemplateOption = Annotated[
    Path | None, Option("A Jinja chat template, in place of the model's.", DATA, "FILE")
]
SystemOption = Annotated[
    str | None,
    Option(
        "The system prompt of each conversation that has none. Default for eval, data and "
        "generate: the run's own.",
        DATA,
    ),
]
ColumnsOption = Annotated[
    str | None,
    Option(
        "Which column of the data plays which part, as in 'prompt=Q,completion=A' or "
        "'text=body'. Default for eval, data and generate: the run's own.",
        DATA,
        "PART=NAME,...",
    ),
]
SkipBadRowsOption = Annotated[
    bool, Option("Count and list the rows that cannot be read, and go on without them.", DATA)
]
BackendOption = Annotated[
    BackendName,
    Option(
        "cuda is a GPU, and emulated its kernels on the CPU. cpu is the NumPy oracle, and not for "
        "checking kernels. auto takes a GPU if there is one.",
        DEVICE,
    ),
]
PrecisionOption = Annotated[
    Precision,
    Option(
        "strict is float32 and fast is bfloat16; with --backend cpu, float64 and float32. fp8 is "
        "fast with training's large matmuls and the frozen weights in FP8, on Ada or a newer GPU.",
        DEVICE,
    ),
]
ChunkOption = Annotated[
    int | None,
    Option(
        "Tokens in a block of RWKV-X's sparse attention. Default: the model's.", RWKV_X, least=1
    ),
]
TopKOption = Annotated[
    int | None,
    Option(
        "Earlier blocks that a token of RWKV-X attends to; 0 is dense attention. Default: the "
        "model's.",
        RWKV_X,
        least=0,
    ),
]
TokenizerOption = Annotated[
    str | None,
    Option(
        "A tokenizer.json, 'world' for RWKV's, or 'bytes'. Default: the model's own, and bytes "
        "for a preset.",
        MODEL,
        "FILE",
    ),
]
