"""RWKV-LM's model must get our sizes and be trained. A stand-in takes the checkout's place."""

import os
from dataclasses import replace

import pytest

from gradgate.oracle.spec.families import stored_config
from gradgate.oracle.spec.parameters import parameter_table
from tests.oracle_.samples import CONFIG

torch = pytest.importorskip("torch")

from gradgate.parity.peers.rwkv_lm import checkout, timing  # noqa: E402

torch.set_num_threads(1)

RWKV7 = replace(CONFIG, rwkv_blocks=3, attention_blocks=0)
SPEC = {"peer": "rwkv-lm", "B": 1, "T": 8, "steps": 9, "recompute": False}
STAND_IN = """
import os
from copy import deepcopy
from torch import autocast, nn
from gradgate.parity.peers.pytorch.model import model_loss

KERNEL, FILES = os.environ["RWKV_KERNEL"], os.listdir()

def holder(*names, **children):
    return nn.ModuleDict({name: nn.Module() for name in names} | children)

class RWKV(nn.Module):
    def __init__(self, args):
        super().__init__()
        att, ffn = holder("receptance", "key", "value", "output", "ln_x"), holder("key", "value")
        self.emb, self.ln_out, self.head = (nn.Module() for _ in range(3))
        self.blocks = nn.ModuleList([holder("ln0"), holder("ln1", "ln2", att=att, ffn=ffn)])
        self.blocks[0].update(deepcopy(self.blocks[1]))

    def training_step(self, batch, index):
        RWKV.trained = dict(self.named_parameters())
        with autocast("cpu"):
            return model_loss(*batch, RWKV.trained, RWKV.config(len(self.blocks)), False)
"""


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    (model := tmp_path / checkout.MODEL).parent.mkdir(parents=True)
    model.write_text(STAND_IN)
    monkeypatch.setattr(os, "environ", {checkout.VARIABLE: str(tmp_path)})
    checkout.model_module.cache_clear()
    yield checkout.model_module()
    checkout.model_module.cache_clear()


def test_it_is_imported_in_its_own_folder_with_its_fastest_kernel(theirs):
    assert (theirs.KERNEL, theirs.FILES) == ("@rwkv3", ["src"])


def test_its_model_gets_every_weight_of_ours_and_learns(theirs):
    theirs.RWKV.config = lambda blocks: replace(RWKV7, rwkv_blocks=blocks)
    spec = SPEC | {"config": stored_config(RWKV7)[1]}
    assert timing.measure(spec, torch.device("cpu"), lambda: None).keys() == {"ms"}
    shapes = {name: x.shape for name, x in theirs.RWKV.trained.items() if x.grad is not None}
    assert shapes == {name: p.shape for name, p in parameter_table(RWKV7).items()}
