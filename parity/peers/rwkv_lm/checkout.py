"""Finds the user's checkout of RWKV-LM, which is no package, and imports its model."""

import os
import sys
from contextlib import chdir
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from gradgate.oracle.spec.layers import HEAD_SIZE
from gradgate.parity.bench.launch_peer import Answer, Spec
from gradgate.parity.peers import process

VARIABLE = "GRADGATE_RWKV_LM"
MODEL = Path("RWKV-v7", "train_temp", "src", "model.py")
PACKAGES = ("torch", "pytorch_lightning", "ninja")
# What its train.py sets, with the choices that its example script calls the faster ones.
SETTINGS = {
    "RWKV_MY_TESTING": "x070",
    "RWKV_HEAD_SIZE": str(HEAD_SIZE),
    "RWKV_KERNEL": "@rwkv3",
    "RWKV_HEAD_L2WRAP_CE_CHUNK": "0",
    "RWKV_JIT_ON": "1",
}


def answer(spec: Spec, timing: str, *packages: str) -> Answer:
    """Answer as `process.answer` does, with the checkout's commit among the versions."""
    if not _model_file().is_file():
        source = "https://github.com/BlinkDL/RWKV-LM"
        return {"error": f"Set {VARIABLE} to the absolute path of a clone of {source}."}
    result = process.answer(spec, (*PACKAGES, *packages), timing, process.extra("rwkv-peers"))
    if "versions" in result:
        result["versions"]["rwkv_lm"] = process.commit(os.environ[VARIABLE]) or "unknown"
    return result


@cache
def model_module() -> ModuleType:
    """Import its model.py. A setting that is already in the environment stays."""
    os.environ.update(SETTINGS | dict(os.environ))
    found = spec_from_file_location("rwkv_lm_model", _model_file())
    assert found and found.loader
    module = sys.modules[found.name] = module_from_spec(found)  # TorchScript looks it up there
    with chdir(_model_file().parents[1]):  # it names its kernels by relative paths
        found.loader.exec_module(module)
    for name, scripted in list(vars(module).items()):
        if name.startswith("_tmix_") and name.endswith("_jit"):  # without its JIT, all call one op
            setattr(module, name.removeprefix("_").removesuffix("_jit"), scripted)
    return module


def _model_file() -> Path:
    return os.environ.get(VARIABLE, "") / MODEL
