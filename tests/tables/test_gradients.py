"""What training loops do between `backward()` and `step()`. Each works, or raises."""

import contextlib
import gc

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flag_gems
from flag_gems import optim
from flag_gems.modules import EmbeddingBagCollection
from flag_gems.runtime.compat import cuda

from ..accuracy_utils import DEVICE
from .twins import NAME, Batch, Twins, bag, close, one_by_one

ADAGRAD = {"optimizer": "Adagrad", "lr": 0.1, "eps": 0.1}


def small(**options):
    return Twins([bag(5, 4), bag(3, 2, "mean")], **ADAGRAD | options)


def test_accumulation(engine):
    twins = Twins([bag(5, 4), bag(3, 2)], **ADAGRAD)
    for size, weighted in (2, False), (5, True), (1, False):
        twins.backward(Batch.drawn(twins.bags, size, weighted=weighted))
        twins.assert_same_weights(0)
    twins.step()
    twins.assert_same_weights()


def test_one_table_is_cleared_and_the_other_accumulates():
    twins = small()
    twins.backward()
    twins.layer[0].zero_grad(), twins.bags[0].zero_grad()
    twins.backward()
    twins.step()
    twins.assert_same_weights()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("owner", ["layer", "optimizer", "foreach"])
def test_zero_grad(owner, set_to_none):
    twins = small(foreach=owner == "foreach")
    twins.layer(*Batch.drawn(twins.bags)).sum().backward()
    (twins.layer if owner == "layer" else twins.ours).zero_grad(set_to_none)
    twins.ours.step()
    twins.assert_same_weights(0)
    twins.backward()
    twins.step()
    twins.assert_same_weights()


def test_buffers_may_be_reused_for_the_next_pass():
    twins = Twins([bag(5, 4)], **ADAGRAD)
    batch = Batch([torch.zeros(3, 2, dtype=torch.int64, device=DEVICE)], [None], [torch.ones(3, 2, device=DEVICE)])
    joined, grad = (batch.ids[0].view(-1), torch.arange(0, 7, 2, device=DEVICE)), torch.empty(3, 4, device=DEVICE)
    for _ in range(2):
        batch.ids[0].random_(5), batch.weights[0].uniform_()
        out = twins.layer(*joined, batch.weights[0].view(-1))
        grad.data.normal_()  # as a CUDA graph writes it, unseen by autograd
        out.backward(grad)
        one_by_one(twins.bags, batch._replace(ids=[batch.ids[0].clone()])).backward(grad.double())
    batch.ids[0].zero_(), batch.weights[0].zero_()
    twins.step()
    twins.assert_same_weights()


@pytest.mark.parametrize("sparse", [True, False])
def test_a_neighbours_gradient_may_share_memory_with_the_outputs(sparse):
    """Autograd hands that memory on to `.grad`, which is then scaled in place."""
    twins, other = Twins([bag(5, 4)]), nn.Embedding(2, 4, sparse=True, device=DEVICE)
    batch, rows = Batch.drawn(twins.bags, 2), torch.arange(2, device=DEVICE)
    neighbour = other(rows) if sparse else other.weight.view(2, 4)
    (neighbour + twins.layer(*batch)).mul(weights := torch.randn(2, 4, device=DEVICE)).sum().backward()
    (other.weight.grad._values() if sparse else other.weight.grad).zero_()
    one_by_one(twins.bags, batch).backward(weights.double())
    twins.assert_same_gradients()


def test_a_buffer_may_take_the_next_gradient_before_the_step():
    """As in a pipeline, whose collectives write it unseen by autograd."""
    twins, grad = small(), torch.empty(4, 6, device=DEVICE)
    batches = [Batch.drawn(twins.bags) for _ in range(2)]
    for batch, out in [(batch, twins.layer(*batch)) for batch in batches]:
        grad.data.normal_()
        out.backward(grad)
        one_by_one(twins.bags, batch).backward(grad.double())
    grad.zero_()
    twins.step()
    twins.assert_same_weights()


@pytest.mark.sanitize
@pytest.mark.parametrize(("order", "foreach"), [(2, None), (2, True), (1, None), (2.5, None), (torch.inf, None)])
def test_clipping_by_norm(engine, order, foreach):
    twins, dense = Twins(**ADAGRAD), nn.Parameter(torch.zeros(2, device=DEVICE))
    twins.backward()
    dense.grad, copied = torch.ones_like(dense), nn.Parameter(dense.double())
    for parameter in copied, *twins.bags.parameters():
        parameter.grad = torch.ones_like(copied) if parameter is copied else parameter.grad.to_dense()
    found = nn.utils.clip_grad_norm_([dense, *twins.layer.parameters()], 0.5, order, foreach=foreach)
    close(found, nn.utils.clip_grad_norm_([copied, *twins.bags.parameters()], 0.5, order))
    close(dense.grad, copied.grad)
    twins.step()
    twins.assert_same_weights()


@pytest.mark.parametrize("order", [1, 2, 3, torch.inf])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 0])
def test_a_norm_shows_what_is_not_finite(engine, order, value):
    layer = EmbeddingBagCollection([(3, 8), (3, 4)], device=DEVICE)
    out = layer([torch.ones(1, 1, dtype=torch.int64, device=DEVICE)] * 2)
    out.backward(torch.tensor([[0, 0, 0, 0, 0, value, 0, 0, 0, -2.0, 0, 0]], device=DEVICE))
    found = [float(table.grad.norm(order)) for table in layer.parameters()]
    assert found == pytest.approx([abs(value), 2], nan_ok=True)


def test_scaling_reaches_aliases_and_not_copies():
    twins = small()
    twins.backward()
    for ours, theirs in twins.pairs():
        kept, before = ours.grad.clone(), theirs.grad.to_dense()
        ours.grad /= 4
        ours.grad.detach().mul_(3)
        ours.grad.data.mul_(0.5)
        theirs.grad *= 3 / 8
        close(kept.to_sparse().to_dense(), before)
        assert repr(kept).startswith("TableGradient(size=")
    twins.step()
    twins.assert_same_weights()


@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_skips_a_step_that_overflows(engine, fused):
    twins = Twins([bag(5, 4), bag(3, 2)])
    dense, scaler = nn.Parameter(torch.zeros((), device=DEVICE)), torch.amp.GradScaler(DEVICE, 1024)
    optimizer = optim.SGD([dense, *twins.layer.parameters()], lr=0.1, fused=fused)
    batch = Batch.drawn(twins.bags)
    for factor in torch.inf, torch.nan, 1:
        twins.assert_same_weights(0)
        scaler.scale(twins.layer(*batch).sum() * factor + dense).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    one_by_one(twins.bags, batch).sum().backward()
    torch.optim.SGD(twins.bags.parameters(), lr=0.1).step()
    twins.assert_same_weights()
    assert (scaler.get_scale(), dense.item()) == (256, pytest.approx(-0.1))


@pytest.mark.parametrize(
    "use",
    [
        lambda tables: torch.optim.SGD(tables, momentum=0.9).step(),
        lambda tables: torch.optim.SGD(tables, foreach=True).step(),
        lambda tables: torch.optim.SGD(tables, fused=True).step(),
        lambda tables: torch.optim.Adagrad(tables).step(),
        lambda tables: torch.optim.Adam(tables).step(),
        lambda tables: nn.utils.clip_grad_value_(tables, 1),
        lambda tables: tables[0].grad.mul_(tables[0]),
        lambda tables: tables[0].grad.add_(1),
        lambda tables: tables[0].grad.norm(dim=0),
        lambda tables: tables[0].grad[0],
    ],
)
def test_other_uses_raise(use):
    twins = small()
    twins.backward()
    with pytest.raises(RuntimeError, match=r"an optimizer of flag_gems\.optim"):
        use(list(twins.layer.parameters()))
    twins.assert_same_weights(0)
    twins.assert_same_gradients()


def test_hooks_get_sparse_gradients():
    twins, seen = small(), []
    twins.backward()  # so that their gradients are added to ones that are pending
    for tables in twins.layer, twins.bags:
        tables[0].weight.register_hook(lambda grad: 2 * grad)
        tables[1].weight.register_post_accumulate_grad_hook(lambda table: seen.append(table.grad.to_dense()))
    for _ in range(2):
        twins.backward()
        close(*seen[-2:])
        twins.step()
    twins.assert_same_weights()


def test_autograd_grad_leaves_no_gradient():
    twins = Twins([bag(5, 4), bag(3, 2)])
    batch = Batch.drawn(twins.bags, weighted=True)
    weights, loss = batch.weights[0].requires_grad_(), twins.layer(*batch).square().sum()
    expected = torch.autograd.grad(one_by_one(twins.bags, batch).square().sum(), [weights, twins.bags[1].weight])
    for wanted, gradient in zip((weights, twins.layer[1].weight), expected, strict=True):
        close(torch.autograd.grad(loss, wanted, retain_graph=True)[0].to_dense(), gradient.to_dense())
    twins.assert_same_gradients()
    loss.backward(inputs=[twins.layer[1].weight])
    twins.bags[1].weight.grad = expected[1]
    twins.assert_same_gradients()


def test_a_second_derivative_raises():
    layer = EmbeddingBagCollection([(3, 2)], "sum", device=DEVICE)
    batch = Batch.drawn(layer, weighted=True)
    weights = batch.weights[0].requires_grad_()
    (first,) = torch.autograd.grad(layer(*batch).sum(), weights, create_graph=True)
    close(first, layer[0].weight[batch.ids[0]].sum(1))
    with pytest.raises(NotImplementedError, match="is not implemented"):
        first.sum().backward()


@pytest.mark.parametrize("passes", [list, reversed, lambda losses: [sum(losses)]], ids=["after", "before", "beside"])
def test_a_table_that_is_also_used_elsewhere(passes):
    twins = small()
    batch, scaler = Batch.drawn(twins.bags), torch.amp.GradScaler(DEVICE, 4)
    for tables, out in (twins.layer, twins.layer(*batch)), (twins.bags, one_by_one(twins.bags, batch)):
        losses = [out.sum(), tables[0].weight.square().sum() + tables[1](batch.ids[1][None]).sum()]
        for loss in passes(losses):
            (scaler.scale(loss) if tables is twins.layer else loss).backward()
    scaler.unscale_(twins.ours)
    twins.assert_same_gradients()
    twins.step()
    twins.assert_same_weights()


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_a_dense_gradient_takes_weight_decay(name):
    twins = Twins([bag(5, 4)], name, lr=0.1, weight_decay=0.5, maximize=True)
    twins.backward()
    for tables in twins.layer, twins.bags:
        tables[0].weight.sum().backward()
    twins.step()
    twins.assert_same_weights()


def test_two_collections_that_share_a_table():
    twins, other = small(), EmbeddingBagCollection([(7, 1), (5, 4)], "sum", device=DEVICE)
    other[1].weight, batch = twins.layer[0].weight, Batch.drawn(other)
    twins.backward()
    other(*batch).sum().backward()
    twins.bags[0](batch.ids[1], batch.offsets[1]).sum().backward()
    twins.step()
    twins.assert_same_weights()


def test_a_model_moves_with_its_gradients():
    twins = small()
    twins.backward()
    twins.layer.to(DEVICE).cpu().double().to(DEVICE)
    twins.step()
    twins.assert_same_weights()


@pytest.mark.parametrize("way", ["reentrant", "non_reentrant", "autocast", "compile", "a mode"])
def test_inside_a_model(way):
    twins, head = Twins([bag(5, 4), bag(3, 2)], **ADAGRAD), nn.Linear(6, 6, device=DEVICE)
    precision = torch.autocast(DEVICE, torch.bfloat16, way == "autocast")

    def model(weights, lookup, batch):
        with precision:
            return head(lookup(*batch[:2], [(weights * 2).to(head(head.bias).dtype), None]).float()).square().sum()

    def ours(*arguments):
        return (
            checkpoint(model, *arguments, use_reentrant=way == "reentrant") if "reentrant" in way else model(*arguments)
        )

    torch._dynamo.reset()
    ours = torch.compile(ours, backend="aot_eager") if way == "compile" else ours
    with flag_gems.use_gems(include=[NAME]) as gems:
        for size in 3, 4:
            batch = Batch.drawn(twins.bags, size, weighted=True)
            weights = [batch.weights[0].clone().requires_grad_() for _ in range(2)]
            with FlopCounterMode(display=False) if way == "a mode" else contextlib.nullcontext():
                ours(weights[0], twins.layer, batch).backward()
            model(weights[1], lambda *lists: one_by_one(twins.bags, lists), batch).backward()
            close(weights[0].grad, weights[1].grad)
        (torch.compile(twins.ours.step, backend="aot_eager") if way == "compile" else twins.ours.step)()
    twins.ours.zero_grad()
    twins.step()
    twins.assert_same_weights()
    assert bool(gems.report()[NAME]["native"]) == (way == "a mode")


@pytest.mark.parametrize(
    "edit", [torch.Tensor.zero_, torch.Tensor.norm, lambda own: own.mul_(2), lambda own: own.add_(own.to_dense()), None]
)
def test_a_graphs_gradient_is_read_afresh_and_never_replaced(edit, monkeypatch):
    twins = small()
    with monkeypatch.context() as capture:
        capture.setattr(cuda, "is_capturing", lambda _: True)
        out = twins.layer(*(batch := Batch.drawn(twins.bags)))
        out.backward(torch.zeros_like(out))
        with pytest.raises(RuntimeError, match="cannot capture this step"):
            optim.SparseAdam(twins.layer.parameters()).step()
    twins.layer(*batch)
    twins.layer[0].weight.grad.pending.terms().gradient.fill_(1)  # as a replay does
    one_by_one(twins.bags, batch).sum().backward()
    twins.assert_same_gradients()
    if edit is None:
        twins.backward()
    with pytest.raises(RuntimeError, match="only inside the CUDA graph"):
        edit(twins.layer[0].weight.grad) if edit else twins.ours.step()


def test_kernels_apply_what_pytorchs_operators_listed():
    twins = Twins(**ADAGRAD)
    with flag_gems.use_gems(exclude=[NAME]):
        twins.backward(Batch.drawn(twins.bags, weighted=True))
    with flag_gems.use_gems(include=[NAME], strict=True) as gems:
        twins.step()
    twins.assert_same_weights()
    assert gems.report()[NAME]["gems"] == 1


def test_transforms_get_pytorchs_operators():
    layer = EmbeddingBagCollection([(3, 2)], "sum", device=DEVICE).requires_grad_(False)
    ids, weights = torch.tensor([[2, 0]], device=DEVICE), torch.ones(1, 2, device=DEVICE)
    close(torch.func.grad(lambda own: layer([ids], None, [own]).sum())(weights), layer[0].weight[ids].sum(2))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward AD"):
        layer([ids], None, [forward_ad.make_dual(weights, weights)])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_trace_holds_no_offsets_or_addresses():
    layer = EmbeddingBagCollection([(3, 2), (5, 2)], device=DEVICE)
    first, second = (Batch.drawn(layer).joined() for _ in range(2))
    with torch.no_grad():
        close(torch.jit.trace(layer, first)(*second), layer(*second))
        with pytest.raises(RuntimeError, match="data-dependent"):
            make_fx(layer)(*first)


def test_inference_mode_leaves_training_possible():
    twins = Twins([bag(11, 4), bag(13, 2)], **ADAGRAD)
    with torch.inference_mode():
        batch = Batch.drawn(twins.bags)
        close(twins.layer(*batch), one_by_one(twins.bags, batch))
    twins.backward()
    twins.step()
    twins.assert_same_weights()


def test_zero_grad_frees_everything_without_the_collector():
    twins, batch = small(), Batch.drawn(small().bags)
    gc.disable()
    try:
        memory, losses = [], []
        for _ in range(2):
            losses.append(twins.layer(*batch).square().sum())
            losses[-1].backward()
            held = twins.layer[0].weight.grad.pending.parts[-1].arguments
            memory += [StorageWeakRef(tensor.untyped_storage()) for tensor in held]
            del held
        nn.utils.clip_grad_norm_(twins.layer.parameters(), 0.1)
        twins.ours.step()
        twins.ours.zero_grad()
        assert [own.expired() for own in memory] == [True] * 6
    finally:
        gc.enable()
