"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gradgate.backends import BackendName
from oracle.spec.config import Precision
from oracle.spec.tuning import Quantization

MODELS = "a Hugging Face folder or name, a run's folder, a checkpoint or a .pth file"
ADAPTERS = "a PEFT adapter, a run or checkpoint of one, entrenar's JSON or an RWKV state"

ModelOption = Annotated[str, Option("--model", metavar="SOURCE", help=f"The model: {MODELS}.")]
AdapterOption = Annotated[
    str | None, Option("--adapter", metavar="SOURCE", help=f"What tunes the model: {ADAPTERS}.")
]
QuantizeOption = Annotated[
    Quantization | None, Option("--quantize", help="Hold the model's projections in 4 bits.")
]
ChatTemplateOption = Annotated[
    Path | None,
    Option("--chat-template", metavar="FILE", help="A Jinja template, in place of the model's."),
]
ColumnsOption = Annotated[
    str | None,
    Option(
        "--columns",
        metavar="PART=NAME,...",
        help="Which column plays which part, as in 'prompt=Q,completion=A' or 'text=body'.",
    ),
]
SeqLenOption = Annotated[
    int | None,
    Option("--seq-len", min=1, max=2**31 - 1, help="Tokens in a row. Default: as for train."),
]
BackendOption = Annotated[
    BackendName,
    Option("--backend", help="A GPU, its kernels emulated on the CPU, or the NumPy oracle."),
]
PrecisionOption = Annotated[
    Precision, Option("--precision", help="On a GPU, strict is float32 and fast is bfloat16.")
]
ChunkOption = Annotated[
    int | None, Option("--chunk", min=1, help="Tokens in a block of RWKV-X's sparse attention.")
]
TopKOption = Annotated[
    int | None,
    Option("--top-k", min=0, help="Earlier blocks that a query attends to; 0 is dense attention."),
]
TokenizerOption = Annotated[
    str | None,
    Option(
        "--tokenizer",
        metavar="FILE",
        help="A tokenizer.json, 'world' for RWKV's, or 'bytes'. Default: the model's own.",
    ),
]
