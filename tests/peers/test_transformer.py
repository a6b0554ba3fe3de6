"""The transformer peers must train the model that we train, and by their fast paths."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.spec.batch import IGNORED, Batch
from gradgate.oracle.spec.families import read_config, stored_config
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.parameters import parameter_table
from gradgate.parity.bench.workloads import LORA, WORKLOADS

torch = pytest.importorskip("torch")
pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")

from gradgate.parity.peers.checks import (  # noqa: E402
    SlowPathError,
    WrongResultError,
    check_in_fp8,
    check_learning,
    check_recorded,
)
from gradgate.parity.peers.transformer import base_model, compiled, peers, timing  # noqa: E402

torch.set_num_threads(1)

CPU = torch.device("cpu")
SIZES = {"vocab_size": 96, "width": 64, "ffn_width": 128, "layers": 2, "heads": 2, "kv_heads": 1}
TINY = replace(LORA, **SIZES)
QWEN3_5, GEMMA3 = (WORKLOADS[f"{name}-4b-lora"].case.config for name in ("qwen3.5", "gemma3"))
TINY_QWEN3_5 = replace(QWEN3_5, **SIZES, **QWEN3_5.example)
TINY_GEMMA3 = replace(GEMMA3, **SIZES, **GEMMA3.example)
T = 12


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spec(quantize=None, recompute=False, config=TINY):
    config = json.loads(json.dumps(stored_config(replace(config, quantize=quantize))[1]))
    return {"peer": "peft", "B": 2, "T": T, "steps": 1, "recompute": recompute, "config": config}


def by_our_names(model):
    """The adapter has PEFT's names in a file, and the rest those of the base model."""

    def ours(name):
        if "lora_" in name:
            return name.replace(".default", "")
        return name.removeprefix("base_model.model.").replace(".base_layer", "")

    return {ours(name): weight for name, weight in model.named_parameters()}


@pytest.mark.parametrize("config", [LORA, QWEN3_5, GEMMA3], ids=lambda config: config.family)
def test_transformers_is_given_the_workloads_config(config):
    theirs = json.loads(base_model.their_config(config).to_json_string(use_diff=False))
    ours = read_config(Fields(theirs, "config.json"))
    assert ours.layer_specs == config.layer_specs
    assert (ours.vocab_size, ours.ends) == (config.vocab_size, config.ends)


@pytest.mark.parametrize(
    ("config", "recompute"),
    [(TINY, False), (TINY, True), (TINY_QWEN3_5, False), (TINY_GEMMA3, False)],
)
def test_peft_computes_the_oracles_loss_and_gradients(config, recompute):
    training = timing.Training(spec(recompute=recompute, config=config), CPU)
    base = training.model.get_base_model()
    assert (base.config._attn_implementation == "flex_attention") == bool(config.window)
    base.set_attn_implementation("sdpa")  # FlexAttention has no backward on a CPU
    weights = by_our_names(training.model)
    assert weights.keys() == parameter_table(config).keys()
    for name, weight in weights.items():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.02)
    assert_the_oracles_results(training, config)


def assert_the_oracles_results(training, config):
    weights, loss = by_our_names(training.model), training.forward().loss
    loss.backward()
    tokens = training.tokens.numpy().astype(np.int32)
    targets = np.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)
    batch = Batch(tokens, targets, np.tile(np.arange(T, dtype=np.int32), (2, 1)))
    arrays = {name: weight.detach().float().numpy() for name, weight in weights.items()}
    expected_loss, expected = OracleEngine(config, arrays, "strict").loss_and_grads(batch)
    assert loss.item() == pytest.approx(expected_loss, rel=2**-8)
    assert {name for name, weight in weights.items() if weight.requires_grad} == expected.keys()
    for name, grad in expected.items():
        error = np.linalg.norm(weights[name].grad.float().numpy() - grad) / np.linalg.norm(grad)
        assert error < 0.05, name  # bfloat16 through two layers


def test_a_peer_counts_as_fp8_only_if_torchao_has_all_its_layers():
    converted = type("Float8Linear", (torch.nn.Linear,), {"__module__": "torchao.float8"})
    model = torch.nn.ModuleDict({"up": converted(1, 1), "lora_A": torch.nn.Linear(1, 1)})
    check_in_fp8(model)
    model["head"] = torch.nn.Linear(1, 1)
    with pytest.raises(SlowPathError, match="head was not in FP8"):
        check_in_fp8(model)


def test_the_compiled_peer_trains_every_weight_as_the_oracle_does(monkeypatch):
    monkeypatch.setitem(compiled.COMPILE, "backend", "aot_eager")  # Inductor takes a minute
    config = replace(TINY, lora=None)
    training = timing.Training(spec(config=config) | {"peer": "compile"}, CPU)
    assert_the_oracles_results(training, config)
    training.peer.check(training.model, training.forward())
    for _ in range(20):  # each update is far smaller than bfloat16's last place
        training.step()
    check_learning(training.losses, config.vocab_size)
    with torch.compiler.set_stance("force_eager"), pytest.raises(SlowPathError):
        training.peer.check(training.model, training.forward())


@pytest.mark.parametrize("losses", [(5, 5), (5, 6), (1, 0.5), (np.inf, 5), (5, np.nan), (5, 0)])
def test_a_peer_whose_loss_is_implausible_or_does_not_fall_is_refused(losses):
    with pytest.raises(WrongResultError, match="Its loss went from"):
        check_learning(losses, 96)


@pytest.mark.parametrize(("recompute", "passes"), [(False, 1), (True, 2)])
def test_a_qlora_step_updates_the_adapter_and_leaves_no_files(recompute, passes):
    training, calls = timing.Training(spec("nf4-double", recompute), CPU), []
    model = training.model.get_base_model()
    projection = model.model.layers[0].mlp.up_proj
    state = projection.base_layer.weight.quant_state
    assert (state.quant_type, state.nested) == ("nf4", True)
    assert model.lm_head.weight.dtype == torch.bfloat16
    projection.register_forward_hook(lambda *_: calls.append(1))
    training.step()
    assert len(calls) == passes
    assert projection.lora_B["default"].weight.any()
    assert not list(Path().iterdir())


def test_attention_gets_no_mask_that_would_slow_it(monkeypatch):
    attend, calls = torch.nn.functional.scaled_dot_product_attention, []

    def spy(*tensors, **options):
        calls.append((options["attn_mask"], options["is_causal"]))
        return attend(*tensors, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    timing.Training(spec(), CPU).forward()
    assert calls == [(None, True)] * TINY.layers


def test_only_the_first_step_comes_before_its_turn(monkeypatch):
    events = []
    monkeypatch.setattr(timing.Training, "step", lambda self: events.append("step"))
    monkeypatch.setattr(timing, "check_learning", lambda *_: None)
    answer = timing.measure(spec(), CPU, lambda: events.append("turn"))
    assert events == ["step", "turn", *["step"] * 4]
    assert answer.keys() == {"ms"}


def test_compiling_takes_few_layers_and_leaves_the_model_whole():
    training, ran = timing.Training(spec(config=replace(TINY_QWEN3_5, layers=5)), CPU), []
    for index, layer in enumerate(training.model.get_base_model().model.layers):
        layer.register_forward_hook(lambda *_, index=index: ran.append(index))
    training.compile()
    training.step()
    assert ran == [0, 1, 2, 0, 1, 2, 3, 4]


def test_a_peer_that_adapts_other_projections_is_refused(monkeypatch):
    monkeypatch.setattr(peers.Peft, "_adapter", lambda _: {"target_modules": ["q_proj"]})
    with pytest.raises(ValueError, match="trains 4 tensors, where gradgate trains 28"):
        timing.Training(spec(), CPU)


def test_a_kernel_counts_only_if_it_went_into_the_result():
    class Kernel(torch.autograd.Function):
        __module__ = "fla.modules.norm.gated"
        forward = staticmethod(lambda context, x: 2 * x)

    x = torch.ones(1, requires_grad=True)
    check_recorded(x + Kernel.apply(x).exp(), "fla", "fla.modules.norm")
    for result, package in (x + x, "fla"), (Kernel.apply(x), "fl"):
        with pytest.raises(SlowPathError, match=f"No kernel from {package} ran"):
            check_recorded(result, package)


@pytest.mark.parametrize("name", ["peft-liger", "unsloth"])
def test_a_peer_that_fell_back_to_plain_peft_is_refused(name):
    training, peer = timing.Training(spec(), CPU), timing.PEERS[name](TINY, False, T)
    with pytest.raises(SlowPathError, match="fused loss"):
        peer.check(training.model, training.forward())
    with pytest.raises(SlowPathError, match=r"Qwen3MLP\.forward ran in place"):
        peer.check(training.model, SimpleNamespace(logits=None))
