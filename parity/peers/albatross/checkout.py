"""Finds the user's checkout of Albatross, which is no package, and the kernels that it built."""

import ast
import os
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from gradgate.parity.bench.launch_peer import Answer, Spec
from gradgate.parity.peers import process

VARIABLE = "GRADGATE_ALBATROSS"
ENGINE = Path("faster3a_2607", "rwkv7_fast_v3a.py")  # its megakernel takes only width 4,096
SAMPLER = Path("faster2_251201", "reference", "rwkv7.py")  # the only release with a fused sampler
APP = Path("faster3a_2605", "app.py")


def answer(spec: Spec, timing: str) -> Answer:
    """Answer as `process.answer` does, with the checkout's commit among the versions."""
    if not _engine_file().is_file():
        source = "https://github.com/BlinkDL/Albatross"
        return {"error": f"Set {VARIABLE} to the absolute path of a clone of {source}."}
    result = process.answer(spec, ("torch",), timing, process.extra("peers"))
    if "versions" in result:
        result["versions"]["albatross"] = process.commit(os.environ[VARIABLE]) or ENGINE.parts[0]
    return result


def engine_module() -> Any:
    """Import its engine anew. Its settings are the module's globals."""
    found = spec_from_file_location("albatross_engine", _engine_file())
    assert found and found.loader
    module = sys.modules[found.name] = module_from_spec(found)  # dataclasses look it up there
    found.loader.exec_module(module)
    return module


def app_sampler() -> Any:
    """Return the sampler of its demo, which cannot be imported without starting a server."""
    import torch

    path, name = os.environ[VARIABLE] / APP, "sample_logits_batch_cuda"
    module, scope = ast.parse(path.read_bytes()), {"torch": torch}
    (function,) = (x for x in module.body if isinstance(x, ast.FunctionDef) and x.name == name)
    function.decorator_list, module.body = [], [function]  # TorchScript needs a module's source
    exec(compile(module, path, "exec"), scope)
    return scope[name]


def kernels(name: str, script: str) -> Any:
    """Load the ops that Albatross's `script` leaves in PyTorch's cache of extensions."""
    import torch
    from torch.utils.cpp_extension import _get_build_directory

    library = Path(_get_build_directory(name, verbose=False), f"{name}.so")
    if not library.is_file():
        raise FileNotFoundError(f"{library} is missing; run Albatross's {script} once.")
    torch.ops.load_library(str(library))
    return getattr(torch.ops, name)


def _engine_file() -> Path:
    return os.environ.get(VARIABLE, "") / ENGINE
