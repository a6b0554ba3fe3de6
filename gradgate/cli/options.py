"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from gradgate.backends import BackendName
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.lora import Quantization

MODELS = "a Hugging Face folder or name, a run's folder, a checkpoint or a .pth file"
ADAPTERS = "a PEFT adapter, a run or checkpoint of one, entrenar's JSON or an RWKV state"
DATA = "A file, folder or quoted glob"

ModelOption = Annotated[str, Option("--model", metavar="SOURCE", help=f"The model: {MODELS}.")]
AdapterOption = Annotated[
    str | None, Option("--adapter", metavar="SOURCE", help=f"Apply this to the model: {ADAPTERS}.")
]
RevisionOption = Annotated[
    str | None,
    Option(
        "--revision",
        metavar="NAME",
        help="The branch, tag or commit of a --model on the Hub. Default: main.",
    ),
]
OtherBaseOption = Annotated[
    bool,
    Option(
        "--allow-other-base",
        help="Apply --adapter although it was trained on another model.",
    ),
]
QuantizeOption = Annotated[
    Literal[Quantization, "none"] | None,
    Option(
        "--quantize",
        help="Hold the model's projections frozen in 4 bits, as QLoRA does. nf4-double quantises "
        "their scales too. Default: as an adapter was trained.",
    ),
]
ChatTemplateOption = Annotated[
    Path | None,
    Option(
        "--chat-template", metavar="FILE", help="A Jinja chat template, in place of the model's."
    ),
]
ColumnsOption = Annotated[
    str | None,
    Option(
        "--columns",
        metavar="PART=NAME,...",
        help="Which column of the data plays which part, as in 'prompt=Q,completion=A' or "
        "'text=body'. Default for eval and data: those of the run that is given.",
    ),
]
SkipBadRowsOption = Annotated[
    bool,
    Option(
        help="Count and list the rows that cannot be read, and go on without them.",
        show_default=False,
    ),
]
SeqLenOption = Annotated[
    int | None,
    Option(
        "--seq-len",
        metavar="N",
        min=1,
        max=2**31 - 1,
        help="The most tokens in a row. Default: as for train.",
    ),
]
BackendOption = Annotated[
    BackendName,
    Option(
        "--backend",
        help="cuda is a GPU, emulated runs its kernels on the CPU, and cpu is the NumPy oracle, "
        "which the checks do not take. auto takes a GPU if there is one.",
    ),
]
PrecisionOption = Annotated[
    Precision,
    Option(
        "--precision",
        help="The kernels compute strict in float32 and fast in bfloat16; the oracle takes float64 "
        "and float32.",
    ),
]
ChunkOption = Annotated[
    int | None,
    Option(
        "--chunk",
        metavar="N",
        min=1,
        help="Tokens in a block of RWKV-X's sparse attention. Default: the model's.",
    ),
]
TopKOption = Annotated[
    int | None,
    Option(
        "--top-k",
        metavar="N",
        min=0,
        help="Earlier blocks that a token of RWKV-X attends to; 0 is dense attention. Default: the "
        "model's.",
    ),
]
TokenizerOption = Annotated[
    str | None,
    Option(
        "--tokenizer",
        metavar="FILE",
        help="A tokenizer.json, 'world' for RWKV's, or 'bytes'. Default: the model's own, and "
        "bytes for a preset.",
    ),
]
