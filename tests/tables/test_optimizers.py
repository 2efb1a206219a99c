"""`flag_gems.optim` against `torch.optim`."""

import copy
import io

import pytest
import torch
from torch import nn

import flag_gems
from flag_gems import optim
from flag_gems.modules import EmbeddingBagCollection

from ..accuracy_utils import DEVICE
from .twins import NAME, Batch, Twins, bag, close, mixed_bags, one_by_one

OPTIMIZERS = optim.SGD, optim.Adagrad, optim.SparseAdam, optim.RowwiseAdagrad
SETTINGS = [
    ("SGD", {"lr": torch.tensor(0.25), "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.5, "dampening": 0.25}),
    ("SGD", {"lr": 0.1, "momentum": 0.5, "nesterov": True, "maximize": True}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.5, "initial_accumulator_value": 0.25, "eps": 0.1}),
    ("SparseAdam", {"lr": 0.1, "betas": (0.5, 0.75), "eps": 0.01, "maximize": True}),
]


@pytest.mark.sanitize
@pytest.mark.parametrize(("name", "options"), SETTINGS, ids=str)
def test_steps_and_state_are_pytorchs(engine, name, options):
    twins = Twins(None, name, **options)
    for _ in range(2):
        twins.backward()
        twins.step()
    twins.assert_same_weights()
    ours, theirs = twins.ours.state_dict(), twins.theirs.state_dict()
    assert ours["param_groups"] == theirs["param_groups"]
    assert ours["state"].keys() == theirs["state"].keys()
    for table, state in theirs["state"].items():
        assert ours["state"][table].keys() == state.keys()
        for key, value in state.items():
            close(torch.as_tensor(ours["state"][table][key]), torch.as_tensor(value).to_dense())


@pytest.mark.sanitize
@pytest.mark.parametrize("widths", [(4, 12), (7, 200)], ids=str)
def test_rowwise_adagrad(engine, widths):
    twins = Twins([bag(5, width) for width in widths])
    optimizer = optim.RowwiseAdagrad(twins.layer.parameters(), 0.1, 1, initial_accumulator_value=0.5, eps=0.01)
    sums = [torch.full((5,), 0.5, dtype=torch.float64, device=DEVICE) for _ in widths]
    for step in range(2):
        twins.backward(Batch.drawn(twins.bags, 2))
        optimizer.step()
        for (ours, theirs), total in zip(twins.pairs(), sums, strict=True):
            total += theirs.grad.to_dense().square().mean(1)
            theirs.data -= 0.1 / (1 + step) * theirs.grad.to_dense() / (total.sqrt() + 0.01)[:, None]
            ours.grad = theirs.grad = None
            close(optimizer.state[ours]["sum"], total)
    twins.assert_same_weights()


def test_rows_too_wide_for_one_program_go_to_pytorch():
    layer = EmbeddingBagCollection([(2, 2052)], device=DEVICE)
    before = layer[0].weight.detach().clone()
    layer([torch.zeros(1, 1, dtype=torch.int64, device=DEVICE)]).sum().backward()
    with flag_gems.use_gems(include=[NAME]) as gems:
        optim.RowwiseAdagrad(layer.parameters(), lr=0.5).step()
    assert gems.report()[NAME]["reasons"] == {"rows of over 2048 elements": 1}
    close(before - layer[0].weight, torch.tensor([[0.5], [0]], device=DEVICE).expand(2, 2052))


def test_groups_frozen_tables_schedulers_and_dense_layers():
    twins, heads = Twins(), [head := nn.Linear(32, 1, device=DEVICE), copy.deepcopy(head).double()]
    batches, calls = [Batch.drawn(twins.bags) for _ in range(2)], []
    for library, tables, head in zip((optim, torch.optim), (twins.layer, twins.bags), heads, strict=True):
        tables[1].requires_grad_(False)
        groups = [
            {"params": [tables[0].weight, tables[1].weight, head.bias]},
            {"params": head.weight, "weight_decay": 1},
        ]
        optimizer = library.Adagrad(groups, lr=0.1, eps=0.1)
        optimizer.add_param_group({"params": tables[2].weight, "lr": 0.3})
        if library is torch.optim:  # whose older releases give a new group no state
            optimizer.state[tables[2].weight] = {"step": torch.tensor(0.0), "sum": torch.zeros_like(tables[2].weight)}
        optimizer.register_step_post_hook(lambda *_, library=library: calls.append(library))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for batch in batches:

            def closure(batch=batch, library=library, tables=tables, head=head):
                tables.zero_grad(), head.zero_grad()
                loss = head(tables(*batch) if library is optim else one_by_one(tables, batch)).square().mean()
                loss.backward()
                return loss

            assert optimizer.step(closure) > 0
            schedule.step()
    twins.assert_same_weights()
    torch.testing.assert_close(heads[0].state_dict(), heads[1].float().state_dict())
    assert calls == [optim, optim, torch.optim, torch.optim]


def test_hooks_run_once_when_pytorchs_class_has_been_used():
    weight, calls = nn.Parameter(torch.ones(1)), []
    torch.optim.SGD([weight])
    weight.grad, optimizer = torch.ones(1), optim.SGD([weight], lr=0.5)
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    optimizer.step()
    assert (calls, weight.item()) == ([1], 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_resumed_run_repeats_the_bits(kind, dtype):
    def train(layer, optimizer, batch):
        layer(*batch).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    layers = [EmbeddingBagCollection([(5, 4), (3, 4)], device=DEVICE, dtype=dtype) for _ in range(2)]
    optimizers, batch = [kind(layer.parameters(), lr=0.01) for layer in layers], Batch.drawn(layers[0])
    train(layers[0], optimizers[0], batch)
    torch.save([layers[0].state_dict(), optimizers[0].state_dict()], stored := io.BytesIO())
    for target, state in zip((layers[1], optimizers[1]), torch.load(io.BytesIO(stored.getvalue())), strict=True):
        target.load_state_dict(state)
    for layer, optimizer in zip(layers, optimizers, strict=True):
        train(layer, optimizer, batch)
    torch.testing.assert_close(*[layer.state_dict() for layer in layers], atol=0, rtol=0)
    torch.testing.assert_close(*[optimizer.state_dict()["state"] for optimizer in optimizers], atol=0, rtol=0)


@pytest.mark.parametrize(("name", "options"), [SETTINGS[1], *SETTINGS[3:]], ids=str)
def test_pytorchs_checkpoints_load_both_ways(name, options):
    twins = Twins([bag(5, 4), bag(3, 4)], name, **options)
    twins.backward()
    twins.step()
    ours, theirs = copy.deepcopy((twins.ours.state_dict(), twins.theirs.state_dict()))
    twins.ours.load_state_dict(theirs)
    twins.theirs.load_state_dict(ours)
    twins.backward()
    twins.step()
    twins.assert_same_weights()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [(torch.bfloat16, -1.5, 2**-7), (torch.float16, 1.5, 2**-10), (torch.float16, 0, 2**-24)],
)
def test_updates_below_the_precision_arrive_on_average(engine, dtype, start, spacing):
    layer = EmbeddingBagCollection([(16, 128)], "sum", device=DEVICE, dtype=dtype)
    weight, moved = nn.init.constant_(layer[0].weight, start), []
    layer([torch.arange(16, device=DEVICE)[None]]).sum().backward()
    optimizer = optim.SGD([weight], lr=spacing / 4)
    for _ in range(2):
        optimizer.step()
        moved.append((start - weight.detach().double()) / spacing)
        nn.init.constant_(weight, start)
        assert moved[-1].unique().tolist() == [0, 1]
        assert abs(moved[-1].mean() - 1 / 4) < 0.04
    for first, second in moved, (moved[0][1:], moved[0][:-1]), (moved[0][:, 1:], moved[0][:, :-1]):
        assert abs((first * second).mean() - 1 / 16) < 0.025  # neither steps nor neighbours go together


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_keeps_what_is_exact(engine, dtype):
    layer = EmbeddingBagCollection([(1, 8)], "sum", device=DEVICE, dtype=dtype)
    values = torch.tensor([[0, -0.0, 1, -2, torch.inf, -torch.inf, torch.nan, torch.finfo(dtype).max]]).to(
        DEVICE, dtype
    )
    layer.load_state_dict({"0.weight": values})
    layer([torch.zeros(1, 1, dtype=torch.int64, device=DEVICE)]).backward(torch.zeros_like(values))
    optim.Adagrad(layer.parameters()).step()
    torch.testing.assert_close(layer[0].weight.detach(), values, atol=0, rtol=0, equal_nan=True)


def test_a_step_between_forward_and_backward_is_noticed():
    layer = EmbeddingBagCollection([(3, 2)], "sum", device=DEVICE)
    ids, weights = [torch.zeros(1, 1, dtype=torch.int64, device=DEVICE)], [torch.ones(1, 1, device=DEVICE)]
    layer(ids).sum().backward()
    late = layer(ids, None, [weights[0].requires_grad_()])
    optim.SGD(layer.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        late.sum().backward()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (optim.SGD, {"weight_decay": 0.1}, "not compatible with sparse gradients"),
        (optim.Adagrad, {"weight_decay": 0.1}, "not compatible with sparse gradients"),
        (optim.SGD, {"differentiable": True}, "differentiable=True"),
        (optim.SparseAdam, {}, "does not support dense gradients"),
    ],
)
def test_a_refused_step_changes_nothing(kind, options, message):
    twins, dense = Twins([bag(3, 2)]), nn.Parameter(torch.ones(1, device=DEVICE))
    (twins.layer(*Batch.drawn(twins.bags)).sum() + dense).backward()
    optimizer = kind([*twins.layer.parameters(), dense], **options)
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    twins.assert_same_weights(0)
    assert dense == 1
    assert not any(state["step"] for state in optimizer.state.values())


def test_state_of_other_tables_is_refused():
    small, large = (EmbeddingBagCollection([(rows, 2)], device=DEVICE) for rows in (3, 4))
    optimizer = optim.Adagrad(large.parameters())
    optimizer.load_state_dict(optim.Adagrad(small.parameters()).state_dict())
    large(*Batch.drawn(large)).sum().backward()
    with pytest.raises(RuntimeError, match="does not fit its table"):
        optimizer.step()
    large[0].weight.data = large[0].weight.data.half()
    with pytest.raises(RuntimeError, match="changed its dtype"):
        optim.SGD(large.parameters()).step()


def test_bad_arguments():
    tables = list(EmbeddingBagCollection.from_modules(mixed_bags()).parameters())
    for kind in OPTIMIZERS:
        with pytest.raises(ValueError, match="Invalid"):
            kind(tables, lr=-1)
    with pytest.raises(ValueError, match="takes only the tables"):
        optim.RowwiseAdagrad([*tables, nn.Parameter(torch.ones(2, 2))])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "options"), [("Adagrad", {"lr": 0.1, "eps": 0.1}), SETTINGS[1]], ids=str)
def test_a_cuda_graph_replays_the_step(name, options):
    twins, side = Twins([bag(50, 8), bag(9, 4)], name, **options), torch.cuda.Stream()
    ids, offsets = torch.zeros(12, dtype=torch.int64, device=DEVICE), torch.arange(0, 13, 2, device=DEVICE)

    def ours():
        twins.layer(ids, offsets).square().sum().backward()
        twins.ours.step()
        twins.ours.zero_grad()

    def theirs():
        one_by_one(twins.bags, Batch(ids.chunk(2), [offsets[:3]] * 2, [None] * 2)).square().sum().backward()
        twins.step()

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        ours(), theirs()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours()
    for _ in range(2):
        ids.random_(9)
        graph.replay(), theirs()
    twins.assert_same_weights(1e-4)

    adam = optim.SparseAdam(twins.layer.parameters())
    twins.layer(ids, offsets).sum().backward()
    with pytest.raises(RuntimeError, match="cannot capture this step"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        adam.step()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_large_skewed_step_repeats_its_bits_in_little_memory(kind):
    tables, batch, length, rows, width = 4, 4096, 20, 50_000, 128
    twins, found = Twins([bag(rows, width) for _ in range(tables)]), []
    ids = (torch.rand(tables * batch * length, device=DEVICE) ** 6 * (rows - 1)).long()
    offsets, grad = torch.arange(tables * batch + 1, device=DEVICE) * length, torch.randn(batch, tables * width).cuda()
    distinct = sum(len(part.unique()) for part in ids.chunk(tables))
    for _ in range(2):
        layer = copy.deepcopy(twins.layer)
        optimizer = kind(layer.parameters(), lr=0.01, **{} if kind is optim.SGD else {"eps": 0.1})
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        layer(ids, offsets).backward(grad)
        optimizer.step()
        assert torch.cuda.max_memory_allocated() - before <= 1.5 * (grad.nbytes + 4 * width * distinct + 40 * len(ids))
        found.append(layer.state_dict())
    torch.testing.assert_close(*found, atol=0, rtol=0)

    with flag_gems.use_gems(exclude=[NAME]):
        optimizer = kind(twins.layer.parameters(), **optimizer.defaults)
        twins.layer(ids, offsets).backward(grad)
        optimizer.step()
    torch.testing.assert_close(found[0], twins.layer.state_dict(), atol=1e-3, rtol=1e-4)


def test_momentum_updates_all_tables_at_once_also_from_pytorchs_sparse_buffers():
    twins = Twins(optimizer="SGD", lr=0.1, momentum=0.5, dampening=0.25)
    twins.layer[1].weight.requires_grad_(False), twins.bags[1].weight.requires_grad_(False)
    twins.backward(), twins.step()
    twins.layer.requires_grad_(), twins.bags.requires_grad_()
    twins.ours.load_state_dict(copy.deepcopy(twins.theirs.state_dict()))
    for passes in 2, 1:  # the table that was frozen starts its buffer without dampening
        twins.backward()
        with flag_gems.use_gems(include=["embedding_bag_collection"]) as gems:
            twins.step()
        assert gems.report()["embedding_bag_collection"]["gems"] == passes
        twins.assert_same_weights()


def test_a_momentum_buffer_of_another_shape_is_refused_before_any_update():
    twins = Twins(optimizer="SGD", lr=0.1, momentum=0.5)
    twins.backward()
    twins.ours.state[twins.layer[2].weight]["momentum_buffer"] = torch.zeros(2, 2, device=DEVICE)
    with pytest.raises(RuntimeError, match="does not fit its table"):
        twins.ours.step()
    twins.assert_same_weights()


@pytest.mark.parametrize("options", [{"dampening": 0.25}, {"nesterov": True, "maximize": True}], ids=str)
def test_momentum_of_a_table_with_a_hook(options):
    twins = Twins(optimizer="SGD", lr=0.1, momentum=0.5, **options)
    twins.layer[1].weight.register_hook(lambda grad: grad)
    for _ in range(3):
        twins.backward(), twins.step()
    twins.assert_same_weights()


@pytest.mark.sanitize
@pytest.mark.parametrize(("dtype", "spacing"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)], ids=str)
def test_momentum_rounds_each_16_bit_row_once_and_at_random(engine, dtype, spacing):
    layer = EmbeddingBagCollection([(9, 256), (1, 4), (6, 192)], "sum", device=DEVICE, dtype=dtype)
    optimizer = optim.SGD(layer.parameters(), lr=spacing / 2, momentum=0.5)
    every = [torch.arange(len(table), device=DEVICE)[None] for table in layer.parameters()]
    for ids in every, [own[:, :3] for own in every]:
        for table in layer.parameters():
            nn.init.constant_(table, 1.5)
        optimizer.zero_grad()
        layer(ids).sum().backward()
        optimizer.step()
    for table in layer[0].weight, layer[2].weight:
        moved, buffer = (1.5 - table.detach().double()) / spacing, optimizer.state[table]["momentum_buffer"]
        assert moved.unique().tolist() == [0, 1]
        assert [float(moved[:3].mean()), float(moved[3:].mean())] == pytest.approx([3 / 4, 1 / 4], abs=0.06)
        assert (buffer[:3].unique().tolist(), buffer[3:].unique().tolist()) == ([1.5], [0.5])


def test_momentum_goes_on_through_a_batch_without_ids(engine):
    twins = Twins(None, "SGD", lr=0.1, momentum=0.5)
    for longest in 3, 0:
        twins.backward(Batch.drawn(twins.bags, longest=longest)), twins.step()
    twins.assert_same_weights()


@pytest.mark.parametrize(("name", "options"), [SETTINGS[1], *SETTINGS[3:]], ids=str)
def test_a_step_that_strict_refuses_can_be_repeated(name, options):
    twins = Twins([bag(5, 4)], name, **options)
    twins.layer[0].weight.data = twins.layer[0].weight.data.t().contiguous().t()
    for _ in range(2):
        twins.backward()
        with flag_gems.use_gems(strict=True), pytest.raises(flag_gems.FallbackError):
            twins.ours.step()
        twins.step()
    twins.assert_same_weights()
