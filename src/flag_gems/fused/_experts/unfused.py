"""The operators of ops/experts.py in plain PyTorch, for where no kernel can run."""

import torch
from torch import Tensor

from ...kernels.common.dtypes import computed_in
from ...ops.experts import either


def routes(ids: Tensor, experts: int) -> tuple[Tensor, ...]:
    keys, order = ids.flatten().clamp(max=experts).sort(stable=True)
    keys.new_empty(1).expand(experts + 1).index_select(0, keys)  # refuses a negative one
    offsets = torch.searchsorted(keys, torch.arange(experts, dtype=keys.dtype, device=keys.device), right=True)
    rows = order.argsort().view(ids.shape)
    return offsets.int(), keys.int(), rows.where(ids < experts, -1 - rows).int().contiguous()


def spread_tokens(tokens: Tensor, weights: Tensor | None, places: Tensor | None) -> Tensor:
    terms = tokens[:, None].to(computed_in(tokens.dtype))
    if weights is not None:
        terms = terms * _where_taken(weights, places)[..., None].to(terms.dtype)
    if places is None:
        return terms.flatten(0, 1).to(tokens.dtype).contiguous()
    terms = _where_taken(terms, places[..., None]).flatten(0, 1).to(tokens.dtype)
    return terms.index_select(0, _rows_of(places).argsort())


def combined_rows(rows: Tensor, weights: Tensor | None, places: Tensor | None) -> Tensor:
    terms = _by_pair(rows, places, either(weights, places).shape)
    if weights is not None:
        terms = terms * _where_taken(weights, places)[..., None].to(terms.dtype)
    return terms.sum(1).to(rows.dtype).contiguous()


def dotted_rows(rows: Tensor, tokens: Tensor, places: Tensor | None, k: int) -> Tensor:
    return _where_taken((_by_pair(rows, places, (tokens.shape[0], k)) * tokens[:, None]).sum(-1), places).contiguous()


def multiplied(x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor) -> Tensor:
    experts, is_taken = ids.flatten().clamp(max=weight.shape[0] - 1), ids[..., None] < weight.shape[0]
    rows = (x if x.dim() == 3 else x[:, None]).where(is_taken, 0).flatten(0, 1)
    out = (weight.index_select(0, experts) @ rows[..., None])[..., 0]
    out = out if bias is None else out + bias.index_select(0, experts)
    return out.unflatten(0, ids.shape).where(is_taken, 0).to(x.dtype).contiguous()


def _by_pair(rows: Tensor, places: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    rows = rows.to(computed_in(rows.dtype))
    if places is None:
        return rows.unflatten(0, shape)
    return _where_taken(rows.index_select(0, _rows_of(places)).unflatten(0, shape), places[..., None])


def _rows_of(places: Tensor) -> Tensor:
    return places.where(places >= 0, -1 - places).flatten()


def _where_taken(items: Tensor, places: Tensor | None) -> Tensor:
    return items if places is None else items.where(places >= 0, 0)
