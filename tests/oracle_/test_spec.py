"""Batches, configs and the parameter table."""

import math
from dataclasses import replace

import numpy as np
import pytest

from gradgate.oracle.spec.batch import IGNORED, Batch, Totals
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.layers import LowRank
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.oracle.spec.parameters import parameter_table
from tests.oracle_.samples import CONFIG


def test_by_default_a_row_is_one_untrained_document():
    batch = Batch.of(5, [[4, 0, 2]])
    assert (batch.shape, batch.trained) == ((1, 3), 0)
    assert batch.targets.tolist() == [[IGNORED] * 3]
    assert batch.positions.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint64])
def test_a_view_becomes_a_contiguous_int32_copy(dtype):
    ids = np.array([[1, 2, 3], [4, 5, 255]], dtype)
    batch = Batch.of(256, ids.T[::-1], ids.T)
    ids[:] = 0
    assert batch.input_ids.tolist() == [[3, 255], [2, 5], [1, 4]]
    assert batch.trained == 6
    for array in (batch.input_ids, batch.targets, batch.positions):
        assert (array.dtype, array.flags.c_contiguous) == (np.int32, True)


class OnAGpu:
    def __array__(self, dtype=None, copy=None):
        raise TypeError("Copy it to the host first.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": [[0, 5]]}, "input_ids[0, 1] is 5, outside the vocabulary (0 to 4)."),
        ({"input_ids": [[0], [IGNORED]]}, "input_ids[1, 0] is -100, outside"),
        ({"input_ids": [[2**32]]}, "input_ids[0, 0] is 4294967296, outside"),
        ({"input_ids": [[0.0, 1.0]]}, "input_ids must hold integers, not float64."),
        ({"input_ids": [[True]]}, "input_ids must hold integers, not bool."),
        ({"input_ids": [0, 1]}, "input_ids must have shape [B, T]"),
        ({"input_ids": [[]]}, "not be empty"),
        ({"weights": OnAGpu()}, "NumPy cannot read weights: Copy it to the host first."),
        ({"input_ids": [[0, 1], [2]]}, "The rows of input_ids differ in length."),
        ({"targets": [[0, -1]]}, "targets[0, 1] is -1, outside the vocabulary (0 to 4) and not"),
        ({"targets": [[5, 0]]}, "targets[0, 0] is 5, outside"),
        ({"targets": [[0]]}, "targets has shape (1, 1), input_ids (1, 2)."),
        ({"positions": [[0], [1]]}, "positions has shape (2, 1), input_ids (1, 2)."),
        ({"positions": [[0, 2]]}, "positions[0, 1] is 2, not counting up from the last 0."),
        ({"positions": [[1, 2]]}, "positions[0, 0] is 1, not counting up"),
    ],
)
def test_a_bad_batch_is_refused_with_its_cause(arguments, message):
    with pytest.raises(GradgateError) as refusal:
        Batch.of(5, **{"input_ids": [[0, 1]]} | arguments)
    assert message in str(refusal.value)


def test_targets_share_the_loss_and_all_positions_share_l2wrap():
    batches = [Batch.of(5, [[0, 1, 2]], [[IGNORED, 1, 2]]), Batch.of(5, [[0, 1]], [[1, 1]])]
    assert Totals.of(batches).loss_scales(l2wrap=False) == (1 / 4, 0)
    assert Totals.of(batches).loss_scales(l2wrap=True) == (1 / 4, 1e-4 / 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"width": 96}, "Width 96 is not a multiple of 64"),
        ({"width": 0}, "width must be a whole number from 1"),
        ({"vocab_size": 2**31}, "vocab_size must be a whole number"),
        ({"chunk": 2.5}, "chunk must be a whole number"),
        ({"top_k": -1}, "top_k must be a whole number from 0"),
        ({"top_k": True}, "top_k must be a whole number"),
        ({"low_rank": LowRank(8, 8, 0, 8)}, "low_rank.v must be a whole number from 1"),
        ({"low_rank": LowRank(8.5, 8, 8, 8)}, "low_rank.w must be a whole number"),
        ({"attention_blocks": 3}, "3 attention blocks need at least as many RWKV blocks"),
    ],
)
def test_a_bad_model_config_is_refused_with_its_cause(change, message):
    with pytest.raises(GradgateError, match=message):
        replace(CONFIG, **change)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", -1e-3),
        ("lr", math.nan),
        ("weight_decay", math.inf),
        ("beta1", 1),
        ("beta2", -0.1),
        ("eps", 0),
        ("max_grad_norm", math.nan),
    ],
)
def test_a_bad_optimiser_setting_is_refused_by_name(name, value):
    with pytest.raises(GradgateError, match=f"^{name} must be"):
        AdamW(**{"lr": 1e-3, name: value})


@pytest.mark.parametrize(
    ("rwkv_blocks", "attention_blocks", "order"),
    [
        (2, 0, "r0 r1"),
        (3, 1, "r0 r1 r2 a0"),
        (2, 2, "r0 a0 r1 a1"),
        (6, 2, "r0 r1 r2 a0 r3 r4 r5 a1"),
        (5, 2, "r0 r1 a0 r2 r3 a1"),
    ],
)
def test_block_order(rwkv_blocks, attention_blocks, order):
    config = replace(CONFIG, rwkv_blocks=rwkv_blocks, attention_blocks=attention_blocks)
    assert " ".join(f"{block.kind[0]}{block.number}" for block in config.blocks) == order


@pytest.mark.parametrize(
    ("width", "ranks"),
    [(64, (32, 32, 32, 32)), (512, (64, 64, 32, 128)), (1024, (64, 64, 64, 160))],
)
def test_low_rank_widths_round_to_32_with_halves_to_even(width, ranks):
    assert LowRank.for_width(width) == ranks


def test_optimiser_groups():
    table = parameter_table(replace(CONFIG, rwkv_blocks=1, attention_blocks=0))
    matrices = ["att.receptance", "att.key", "att.value", "att.output", "ffn.key", "ffn.value"]
    decayed = ["emb.weight", *(f"blocks.0.{name}.weight" for name in matrices), "head.weight"]
    assert [name for name, p in table.items() if p.decays] == decayed
    assert {n: p.lr_scale for n, p in table.items() if p.lr_scale != 1} == {"blocks.0.att.w0": 2}
