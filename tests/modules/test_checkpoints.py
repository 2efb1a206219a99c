"""What users store of a block-sparse layer."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from flag_gems.modules import BlockSparseLinear

from ..accuracy_utils import DEVICE, data, gems_assert_equal
from .layers import assert_trains_like_dense, pruned


def assert_same(layer, other):
    torch.testing.assert_close(layer.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_the_documented_keys_load():
    stored = {
        "values": torch.tensor([[[1.0, 2.0]], [[3.0, 4.0]]]),
        "bias": torch.tensor([10.0, 20.0, 30.0]),
        "crow_indices": torch.tensor([0, 1, 1, 2]),
        "col_indices": torch.tensor([1, 0], dtype=torch.int32),
        "size": torch.tensor([3, 4]),
    }
    layer = BlockSparseLinear(4, 3, (1, 2), device=DEVICE)
    layer.load_state_dict(stored)
    assert list(layer.state_dict()) == list(stored)
    assert layer(torch.tensor([1.0, 10, 100, 1000], device=DEVICE)).tolist() == [2110, 20, 73]


@pytest.mark.parametrize(("sparsity", "block"), [(0.5, (16, 8)), (0.25, (16, 8)), (1, (16, 8)), (0.5, 4)])
def test_another_pattern_loads_into_a_layer_that_is_in_use(sparsity, block):
    model, other, x = nn.Sequential(pruned()), nn.Sequential(pruned(sparsity, block)), data((5, 48))
    values = model[0].values
    (alive := model(x).sum()).backward()
    model.load_state_dict(other.state_dict())
    assert_same(model, other)
    assert model[0].values is values
    model(x).sum().backward()
    assert (values.grad.shape, alive.requires_grad) == (values.shape, True)
    assert_trains_like_dense(model[0], x)


def test_assigning_to_a_layer_on_the_meta_device():
    layer, other = BlockSparseLinear(48, 32, (16, 8), device="meta"), pruned()
    layer.load_state_dict(other.state_dict(), assign=True)
    assert_same(layer, other)


def test_values_alone_load_into_their_own_pattern():
    layer = pruned()
    layer.load_state_dict({"values": torch.ones_like(layer.values)}, strict=False)
    assert layer.values.eq(1).all()


def test_safetensors(tmp_path):
    files = pytest.importorskip("safetensors.torch")
    layer, other = pruned(0.25), pruned()
    files.save_file(other.state_dict(), tmp_path / "layer")
    layer.load_state_dict(files.load_file(tmp_path / "layer"))
    assert_same(layer, other)


def test_whole_layers_are_copied_pickled_and_cast():
    layer, x = pruned(), data((5, 48))
    torch.save(layer, file := io.BytesIO())
    assert b"flag_gems.modules._" not in pickle.dumps(layer)
    for twin in copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        gems_assert_equal(twin.to(torch.float64)(x.double()), layer(x).double())


BROKEN = {
    "crow_indices must rise": {"crow_indices": torch.tensor([0, 3, 2])},
    "must rise from 0": {"crow_indices": torch.tensor([1, 1, 2])},
    "number of blocks, 2": {"crow_indices": torch.tensor([0, 1, 1])},
    r"crow_indices must be .* \[3\]": {"crow_indices": torch.tensor([0, 2])},
    r"col_indices must be .* \[2\]": {"col_indices": torch.tensor([0, 1, 2])},
    "int32 or int64 .* but is torch.float16": {"col_indices": torch.tensor([0, 1]).half()},
    r"lie in \[0, 6\)": {"col_indices": torch.tensor([0, 6])},
    "must lie in": {"col_indices": torch.tensor([-1, 0])},
    "without repeats": {"col_indices": torch.tensor([1, 1])},
    "rise within each": {"col_indices": torch.tensor([1, 0])},
    "not blocks that divide": {"values": torch.ones(2, 16, 7)},
    r"values of shape \[2, 128\]": {"values": torch.ones(2, 128)},
    r"size is \[32, 40\]": {"size": torch.tensor([32, 40])},
    "col_indices is missing": {"col_indices": None},
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_pattern_says_why_and_changes_nothing(message):
    sound = {"values": torch.ones(2, 16, 8), "crow_indices": torch.tensor([0, 2, 2]), "col_indices": torch.arange(2)}
    stored = pruned().state_dict() | sound | BROKEN[message]
    model = nn.Sequential(pruned())
    before = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match=rf"broken block pattern: 0\..*{message}"):
        model.load_state_dict({f"0.{key}": value for key, value in stored.items() if value is not None}, strict=False)
    assert_same(model, before)
