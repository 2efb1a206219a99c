import pytest
import torch

from flag_gems.commands import demo
from flag_gems.registry import NAMES
from flag_gems.sample_calls import Call, call_of

from ..accuracy_utils import data, indices, run_python


def test_without_a_gpu_it_checks_every_operator_and_prints_no_speedup():
    done = run_python("-m", "flag_gems", TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert [line.split()[0] for line in done.stdout.splitlines() if line.endswith(" ok")] == list(NAMES)
    assert "speedup" not in done.stdout
    assert f"[1/{len(NAMES)}]" in done.stderr


def test_it_notices_what_goes_wrong():
    table, index = data((4,)), indices(4, (3,))
    for verdict, function in (
        ("WRONG", lambda x: x.gather(0, index) + torch.rand(())),
        ("FELL BACK", lambda x: x.cfloat().gather(0, index)),
        ("NOT REACHED", torch.neg),
    ):
        assert demo._verdict("gather", Call(function, (table,), {})) == verdict


@pytest.mark.parametrize(("overload", "advice"), [("flip", "add `flip_inputs` to"), ("mm.dtype", "reaches mm.dtype")])
def test_a_missing_sample_is_named(overload, advice):
    with pytest.raises(LookupError, match=advice):
        call_of(overload, (4, 4))
