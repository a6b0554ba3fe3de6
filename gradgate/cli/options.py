"""The options that several commands share."""

from typing import Annotated

from typer import Option

from gradgate.backends import BackendName
from oracle.spec.config import Precision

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
        help="A tokenizer.json, or 'bytes'. A checkpoint brings its own.",
    ),
]
