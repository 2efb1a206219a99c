"""What `EmbeddingBagCollection` computes, stores and refuses."""

import copy
import io

import pytest
import torch
from torch import nn

import flag_gems
from flag_gems.kernels.gather import bags as bag_kernels
from flag_gems.modules import EmbeddingBagCollection
from flag_gems.runtime import tracing

from ..accuracy_utils import DEVICE, UNMEASURED, run_python
from .twins import NAME, Batch, Twins, bag, close, mixed_bags, one_by_one


def tensor(values, **options):
    return torch.tensor(values, device=DEVICE, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_results_and_gradients(engine, index):
    twins = Twins()
    batch = Batch.drawn(twins.bags, dtype=index, weighted=True)
    ours, theirs = ([None if w is None else w.clone().requires_grad_() for w in batch.weights] for _ in range(2))
    found, expected = twins.layer(*batch._replace(weights=ours)), one_by_one(twins.bags, batch._replace(weights=theirs))
    close(found, expected)
    found.backward(grad := torch.randn_like(found))
    expected.backward(grad.double())
    twins.assert_same_gradients()
    for k in 0, 2:
        close(ours[k].grad, theirs[k].grad)


@pytest.mark.parametrize("widths", [(1,), (3, 130), (16, 16), (4, 4, 4, 600), (6, 10)], ids=str)
def test_widths(widths):
    twins = Twins([bag(5, width) for width in widths], "Adagrad", lr=0.1, eps=0.1)
    with flag_gems.use_gems(include=[NAME], strict=True):
        twins.backward(Batch.drawn(twins.bags, 3, weighted=True))
        twins.step()
    twins.assert_same_weights()


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3), (torch.float64, 1e-12)]
)
def test_other_dtypes(dtype, tolerance):
    twins = Twins(nn.ModuleList(mixed_bags()).to(dtype))
    twins.backward(tolerance=tolerance)
    twins.assert_same_gradients(tolerance)
    assert twins.layer(*Batch.drawn(twins.bags)).dtype == twins.layer[0].weight.grad.to_sparse().dtype == dtype


@pytest.mark.sanitize
def test_long_bags_and_hubs(replan):
    """Bags that are cut into pieces, and rows whose terms span more chunks than one turn of the loop takes."""
    replan.setattr(bag_kernels, "SHORTEST_PIECE", 16)
    twins = Twins([bag(2, 8, "mean"), bag(40, 4, padding_idx=3)], "Adagrad", lr=0.1, eps=0.1)
    ids = [torch.zeros(200, dtype=torch.int64, device=DEVICE), torch.randint(2, 6, (90,), device=DEVICE)]
    twins.backward(Batch(ids, [tensor([0, 1]), tensor([0, 70])], [None, None]), 1e-4)
    twins.step()
    twins.assert_same_weights(1e-4)


def test_joined_ids_and_matrices(engine):
    bags = [bag(9, 4), bag(5, 8, include_last_offset=True)]
    layer, ids = EmbeddingBagCollection.from_modules(bags), torch.randint(5, (2, 3, 2), device=DEVICE)
    weights, offsets = torch.rand(2, 3, 2, device=DEVICE), torch.arange(0, 13, 2, device=DEVICE)
    expected = torch.cat([own(ids[k], None, weights[k]) for k, own in enumerate(bags)], 1)
    close(layer(ids.flatten(), offsets.int(), weights.flatten()), expected)
    close(layer(list(ids), None, list(weights)), expected)
    close(layer(list(ids.flatten(1)), [offsets[:3], offsets[:4]], list(weights.flatten(1))), expected)
    strided = [torch.stack([part.flatten()] * 2, 1)[:, 0] for part in (ids, offsets, weights)]
    close(layer(*strided), expected)


@pytest.mark.parametrize("size", [0, 2])
def test_a_batch_without_ids(engine, size):
    twins = Twins(None, "SparseAdam")
    nothing = torch.zeros(0, dtype=torch.int64, device=DEVICE)
    out = twins.layer(nothing, nothing.new_zeros(4 * size + 1))
    assert out.shape == (size, 32)
    assert not out.any()
    out.sum().backward()
    assert nn.utils.clip_grad_norm_(twins.layer.parameters(), 1) == 0
    twins.ours.step()
    twins.assert_same_weights(0)


def test_64_bit_offsets(launches, replan):
    for module in tracing, flag_gems.ops.tables, flag_gems.kernels.tables.terms, flag_gems.kernels.sort.rows:
        replan.setattr(module, "INT32_LIMIT", 20)
    twins = Twins(None, "Adagrad", lr=0.1, eps=0.1)
    twins.backward()
    assert twins.layer[0].weight.grad.pending.terms().listed.dtype == torch.int64
    twins.step()
    twins.assert_same_weights()
    assert all(call.variant.wide for call in launches)


def test_over_2_to_the_31_elements():
    """The CPU never maps the pages that nothing touches."""
    layer = EmbeddingBagCollection([(2**25 + 9, 64), (3, 64)], "sum", device="meta", dtype=torch.bfloat16)
    large, last = layer.to_empty(device=DEVICE)[0].weight.detach(), 2**25 + 8
    large[-9:], large[:9], layer[1].weight.data[:] = 2, 1, 4
    weights = torch.ones(3, device=DEVICE, requires_grad=True)
    with flag_gems.use_gems(include=[NAME], strict=True):
        out = layer(tensor([0, last, 1]), tensor([0, 2, 3]), weights)
        out.sum().backward()
        flag_gems.optim.SGD(layer.parameters(), lr=0.5).step()
    assert out[0, ::64].tolist() == [3, 4]
    assert weights.grad.tolist() == [64, 128, 256]
    assert large[[0, 8, last - 1, last], -1].tolist() == [0.5, 1, 2, 1.5]


def test_the_meta_device_gives_shapes():
    layer = EmbeddingBagCollection([(3, 2), (4, 5)], "sum", device="meta", dtype=torch.float16)
    ids, weights = torch.empty(7, dtype=torch.int64, device="meta"), torch.empty(7, device="meta", requires_grad=True)
    out = layer(ids, ids, weights)
    out.sum().backward()
    assert (out.shape, out.dtype, out.is_meta) == ((3, 7), torch.float16, True)
    assert [own.grad.shape for own in (*layer.parameters(), weights)] == [(3, 2), (4, 5), (7,)]


@pytest.mark.parametrize(
    ("name", "options", "dtype", "passes", "order"),
    [
        ("SparseAdam", {}, torch.float32, 1, 2),
        ("SGD", {"momentum": 0.9}, torch.bfloat16, 2, torch.inf),
    ],
    ids=str,
)
def test_launches_do_not_grow_with_the_tables(launches, name, options, dtype, passes, order):
    counts = []
    for tables in 2, 12:
        layer = EmbeddingBagCollection([(3 + k, 4 + 4 * k) for k in range(tables)], device=DEVICE, dtype=dtype)
        optimizer, before = getattr(flag_gems.optim, name)(layer.parameters(), **options), len(launches)
        ids = torch.arange(12, device=DEVICE) % 3
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for _ in range(passes):
                layer(ids, torch.arange(0, 13, 12 // tables, device=DEVICE)).sum().backward()
            nn.utils.clip_grad_norm_(layer.parameters(), 0.1, order)
            optimizer.step()
        assert not {event.name for event in profile.events()} & {"aten::sort", "aten::coalesce", "aten::index_put_"}
        counts.append(len(launches) - before)
    assert counts[0] == counts[1] > 0


def test_a_new_batch_size_needs_no_new_kernel(launches):
    layer = EmbeddingBagCollection([(9, 4), (5, 8)], device=DEVICE)
    optimizer, variants = flag_gems.optim.Adagrad(layer.parameters(), lr_decay=0.1), []
    for size in 1, 2, 7:
        layer([torch.randint(5, (size, 3), device=DEVICE)] * 2).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        variants.append(len({call.variant for call in launches}))
    assert variants[0] == variants[-1]


def test_checkpoints_load_both_ways(tmp_path):
    bags, other = nn.ModuleList(mixed_bags()), nn.ModuleList(mixed_bags())
    layer, batch = EmbeddingBagCollection.from_modules(other), Batch.drawn(bags)
    assert list(layer.state_dict()) == ["0.weight", "1.weight", "2.weight", "3.weight"]
    layer(*batch)
    layer.load_state_dict(bags.state_dict())
    other.load_state_dict(layer.state_dict())
    close(layer(*batch), one_by_one(bags, batch))
    close(one_by_one(other, batch), one_by_one(bags, batch))

    layer.load_state_dict({key: 2 * value for key, value in bags.state_dict().items()}, assign=True)
    close(layer(*batch), 2 * one_by_one(bags, batch))
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(layer.state_dict(), tmp_path / "tables.safetensors")
    close(safetensors.load_file(tmp_path / "tables.safetensors")["2.weight"], 2 * bags[2].weight.cpu())


def test_copies_are_trained_apart():
    twins = Twins()
    torch.save(twins.layer, stored := io.BytesIO())
    assert b"_tables" not in stored.getvalue()
    for clone in copy.deepcopy(twins.layer), torch.load(io.BytesIO(stored.getvalue()), weights_only=False):
        assert clone[0].weight is clone[3].weight
        clone(*Batch.drawn(twins.bags)).sum().backward()
        flag_gems.optim.RowwiseAdagrad(clone.parameters()).step()
        assert not torch.equal(clone[0].weight, twins.layer[0].weight)
    twins.assert_same_weights(0)


def test_from_sizes():
    layer = EmbeddingBagCollection([(500, 4), (6, 2)], ["sum", "mean", "sum"], [None, -1, 0], [0, 1, 0], DEVICE)
    assert [(own.mode, own.padding_idx) for own in layer] == [("sum", None), ("mean", 5), ("sum", 0)]
    assert len(layer) == 3
    assert layer[0].weight is layer[-1].weight
    assert 0.9 < layer[0].weight.std() < 1.1
    assert not torch.cat([layer[1].weight[5], layer[2].weight[0]]).any()


def test_tables_that_kernels_cannot_read_go_to_pytorch():
    twins = Twins(None, "SGD", lr=0.1)
    twins.layer[1].weight.data = twins.layer[1].weight.data.t().contiguous().t()
    with flag_gems.use_gems(include=[NAME]) as gems:
        twins.backward()
        twins.step()
    twins.assert_same_weights()
    assert gems.report()[NAME]["reasons"] == {"tables that are not plain, contiguous and aligned tensors": 2}


@pytest.mark.parametrize("change", [lambda own: own.view(4, 6), torch.Tensor.t, lambda own: own.view(torch.float16)])
def test_a_table_that_changes_at_the_same_address_is_noticed(change):
    layer = EmbeddingBagCollection([(6, 4)], "sum", device=DEVICE)
    table, batch = layer[0].weight, (tensor([3, 1]), tensor([0, 1, 2]))
    with flag_gems.use_gems(include=[NAME]):
        layer(*batch)
        table.data = change(table.data)
        torch.testing.assert_close(layer(*batch), table[[3, 1]], equal_nan=True)


def test_the_cpu_needs_no_interpreter():
    script = """
        import torch, flag_gems
        layer = flag_gems.modules.EmbeddingBagCollection([(3, 2), (3, 1)], "sum")
        before, optimizer = layer[1].weight.tolist(), flag_gems.optim.SGD(layer.parameters(), lr=1)
        layer(torch.tensor([0, 2, 2]), torch.tensor([0, 1, 3])).sum().backward()
        optimizer.step()
        print((torch.tensor(before) - layer[1].weight).round().flatten().tolist())
    """
    assert run_python(script=script, TRITON_INTERPRET=None, **UNMEASURED).stdout.strip() == "[0.0, 0.0, 2.0]"


BAD_SIZES = {
    "sizes must list": lambda: EmbeddingBagCollection([(3, 0)]),
    "rows and the width": lambda: EmbeddingBagCollection([]),
    "features must name": lambda: EmbeddingBagCollection([(3, 2), (3, 2)], features=[0, 0]),
    "an entry for each": lambda: EmbeddingBagCollection([(3, 2)], ["sum", "sum"]),
    "'sum' or 'mean'": lambda: EmbeddingBagCollection.from_modules([bag(3, 2, "max")]),
    "max_norm": lambda: EmbeddingBagCollection.from_modules([bag(3, 2, max_norm=1)]),
    "is a Linear": lambda: EmbeddingBagCollection.from_modules([nn.Linear(3, 2)]),
    "one dtype": lambda: EmbeddingBagCollection.from_modules([bag(3, 2), bag(3, 2).half()]),
    "takes a DeviceMesh": lambda: EmbeddingBagCollection([(3, 2)]).shard([0, 1]),
}


@pytest.mark.parametrize("message", BAD_SIZES)
def test_bad_tables(message):
    kind = {"is a Linear": TypeError, "takes a DeviceMesh": TypeError, "one dtype": RuntimeError}
    with pytest.raises(kind.get(message, ValueError), match=message):
        BAD_SIZES[message]()


def test_an_option_that_is_set_later_is_refused_too():
    layer = EmbeddingBagCollection([(3, 2)], device=DEVICE)
    layer[0].max_norm = 1
    with pytest.raises(ValueError, match="max_norm"):
        layer(*Batch.drawn(layer))


# Each takes two ids and three offsets that would do.
BAD_CALLS = [
    (TypeError, "must be a Tensor", lambda i, o: (i,)),
    (TypeError, "must be lists", lambda i, o: ([i, i], o)),
    (ValueError, "dense vector", lambda i, o: (i[None], o)),
    (ValueError, r"2 \* batch \+ 1", lambda i, o: (i, o[:2])),
    (ValueError, "no bags", lambda i, o: (i, o[:1])),
    (ValueError, "lists of 2", lambda i, o: ([i], [o])),
    (ValueError, "equally many bags", lambda i, o: ([i, i], [o, o[:1]])),
    (ValueError, "needs its offsets", lambda i, o: ([i, i],)),
    (ValueError, "must be None", lambda i, o: ([i[None], i[None]], [o, o])),
    (ValueError, "2 ids, but 3", lambda i, o: ([i, i], [o, o], [o.float(), None])),
    (ValueError, "but their weights", lambda i, o: ([i[None]] * 2, None, [i[:, None].float(), None])),
    (RuntimeError, "int32 or int64", lambda i, o: (i.float(), o)),
    (RuntimeError, "floating-point", lambda i, o: ([i, i], [o, o], [i, None])),
    (RuntimeError, "same device", lambda i, o: (i.to("meta"), o)),
    (NotImplementedError, "mode='sum'", lambda i, o: (i, o, i.float())),
    (NotImplementedError, "mode='sum'", lambda i, o: ([i, i], [o, o], [None, i.float()])),
]


@pytest.mark.parametrize(("kind", "message", "arguments"), BAD_CALLS, ids=[message for _, message, _ in BAD_CALLS])
def test_bad_calls(kind, message, arguments):
    layer = EmbeddingBagCollection([(3, 2), (3, 2)], ["sum", "mean"], device=DEVICE)
    with pytest.raises(kind, match=message):
        layer(*arguments(tensor([0, 1]), tensor([0, 1, 2])))


BAD_DATA = {
    "past its own table": "t([3, 0]), t([0, 1, 2])",
    "negative": "t([0, -1]), t([0, 1, 2])",
    "over 32 bits": "t([2**32, 0]), t([0, 1, 2])",
    "a late start": "t([0, 0]), t([1, 1, 2])",
    "an early end": "t([0, 0]), t([0, 1, 1])",
    "falling offsets": "t([0, 0]), t([0, 2, 1, 2, 2])",
    "bags of ids that are missing": "t([0])[:0], t([0, 1, 2])",
    "a late start in a list": "[t([0]), t([0])], [t([0]), t([1])]",
    "a late end in a list": "[t([0]), t([0])], [t([0, 2]), t([0, 0])]",
}


@pytest.mark.parametrize("excluded", [[], [NAME]], ids=["kernels", "plain"])
@pytest.mark.parametrize("arguments", BAD_DATA.values(), ids=BAD_DATA)
@pytest.mark.usefixtures("in_python")
def test_bad_ids_and_offsets(arguments, excluded):
    script = f"""if True:
        import functools, torch, flag_gems
        t = functools.partial(torch.tensor, device=flag_gems.device)
        with flag_gems.use_gems(exclude={excluded}):
            flag_gems.modules.EmbeddingBagCollection([(3, 2), (9, 2)], device=flag_gems.device)({arguments}).tolist()
    """
    if DEVICE == "cuda":  # a device-side assert ends the process's use of the GPU
        done = run_python(script=script, check=False)
        assert done.returncode
        assert "device-side assert" in done.stderr or "offsets must" in done.stderr
    else:
        with pytest.raises(RuntimeError, match=r"out of bounds|offsets must"):
            exec(script, {})
