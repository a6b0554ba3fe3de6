"""RWKV-7's folders against flash-linear-attention. `pytest -s` shows how close they come.

fla's kernels need a GPU, so its own modules run here on its own reference ops. They need
flash-linear-attention 0.6.2 and triton, beside the packages of `make crosscheck`.
"""

import runpy

import pytest

import gradgate
from gradgate.formats.rwkv.fla import fla_tensors
from gradgate.models import read_source
from gradgate.oracle.spec.lora import Lora
from tests.gradgate_.exports import export, logits, random_adapter
from tests.gradgate_.models import RWKV7, random_weights
from tests.gradgate_.tokenizer_files import TEXT
from tests.gradgate_.torch_files import write_pth
from tests.oracle_.samples import error

modeling = pytest.importorskip("fla.models.rwkv7.modeling_rwkv7")
peft, torch, transformers = map(pytest.importorskip, ("peft", "torch", "transformers"))

pytestmark = pytest.mark.filterwarnings("ignore:According to Bo")

IDS = list(TEXT.encode()[:37])
TOLERANCE = 1e-4  # fla runs in float32


@pytest.fixture(autouse=True)
def reference_ops(monkeypatch):
    from fla.layers import rwkv7 as layer
    from fla.modules.token_shift.naive import naive_token_shift
    from fla.ops.generalized_delta_rule.dplr.naive import dplr_recurrence
    from fla.ops.rwkv7.fused_addcmul import naive_addcmul_rwkv7
    from fla.ops.rwkv7.fused_k_update import k_update_ref
    from fla.ops.rwkv7.naive import naive_gate_output_correction

    def wkv(r, w, k, v, a, b, **_):
        heads_first = (x.transpose(1, 2) for x in (r * r.shape[-1] ** 0.5, k, v, a, b, w))
        return dplr_recurrence(*heads_first)[0].transpose(1, 2).contiguous(), None

    monkeypatch.setattr(layer, "chunk_rwkv7", wkv)
    monkeypatch.setattr(layer, "fused_addcmul_rwkv7", naive_addcmul_rwkv7)
    monkeypatch.setattr(layer, "fused_k_rwkv7", k_update_ref)
    monkeypatch.setattr(layer, "gate_output_correction", naive_gate_output_correction)
    for module in (layer, modeling):
        monkeypatch.setattr(module, "token_shift", naive_token_shift)
    monkeypatch.setitem(modeling.ACT2FN, "sqrelu", lambda x: x.relu().square())


@pytest.fixture
def saved(tmp_path):
    """A random model with awkward sizes that fla built and saved."""
    ranks = {"decay": 24, "a": 9, "v": 12, "gate": 40}
    sizes = {"hidden_size": 192, "intermediate_size": 200, "num_hidden_layers": 3}
    sizes |= {f"{name}_low_rank_dim": rank for name, rank in ranks.items()}
    config = modeling.RWKV7Config(vocab_size=261, fuse_norm=False, **sizes)
    randomized(modeling.RWKV7ForCausalLM(config)).save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


def randomized(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.2)
    return model


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model


def their_logits(model):
    return model(torch.tensor([IDS]), use_cache=False).logits[0]


def assert_same_logits(model, source, **options):
    found = error(their_logits(model).detach().numpy(), logits(source, IDS, **options))
    print(f"logits: {found:.1e}")
    assert found < TOLERANCE


def test_logits_and_every_gradient(saved):
    theirs, targets = loaded(saved), [*IDS[1:], 260]
    assert_same_logits(theirs, saved)
    torch.nn.functional.cross_entropy(their_logits(theirs), torch.tensor(targets)).backward()
    ours = gradgate.load(saved, backend="cpu", precision="strict")
    grads, layout = (
        ours.loss_and_grads([IDS], [targets]).grads,
        fla_tensors(read_source(saved).config),
    )
    expected = {name: parameter.grad.numpy() for name, parameter in theirs.named_parameters()}
    errors = {x.name: error(x.from_rwkv(grads[n]), expected[x.name]) for n, x in layout.items()}
    print(f"gradients: {max(errors.values()):.1e}")
    assert errors.keys() == expected.keys()
    assert max(errors.values()) < TOLERANCE, errors


def test_an_exported_pth_loads_to_the_same_logits(tmp_path):
    pth = write_pth(tmp_path / "a.pth", random_weights(RWKV7))
    assert_same_logits(model := loaded(out := export(pth, tmp_path / "out")), pth)
    module, name = model.config.auto_map["AutoModelForCausalLM"].split(".")
    assert runpy.run_path(out / f"{module}.py")[name] is type(model)  # for trust_remote_code


def test_peft_loads_our_adapter(tmp_path, saved):
    config = read_source(saved).config
    lora = Lora(4, 6, tuple(config.projections), tokens=(IDS[3], 260))
    ours = random_adapter(tmp_path / "ours", config, saved, lora)
    out = export(ours, tmp_path / "out", format="peft", tokenizer="bytes")
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(out), ours)


def test_we_load_pefts_adapter(tmp_path, saved):
    settings = peft.LoraConfig(r=3, target_modules=["r_proj", "v_proj", "value"])
    theirs = randomized(peft.get_peft_model(loaded(saved), settings))
    theirs.save_pretrained(tmp_path / "adapter")
    assert_same_logits(theirs, tmp_path / "adapter")
