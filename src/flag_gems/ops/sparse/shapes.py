"""The shape rules of matrix products, whichever factor is sparse."""

from ...runtime.fallback import rejected
from ...runtime.operand import broadcast_shape

Shape = tuple[int, ...]

RANKS = {"mm": 2, "addmm": 2, "addmm_": 2, "sparse.mm": 2, "bmm": 3, "baddbmm": 3, "baddbmm_": 3}


def product_shape(name: str, left: Shape, right: Shape) -> Shape:
    """Under the rules of the operator `name`. "linear" transposes `right`."""
    _check_ranks(name, left, right)
    right = right[::-1] if name == "linear" else right
    batch = broadcast_shape(left[:-2], right[:-2])
    if batch is None or left[-1] != right[-2:][0]:
        raise rejected(f"{name}(): shapes {list(left)} and {list(right)} cannot be multiplied")
    return (*batch, *left[-2:-1], *right[1:][-1:])


def _check_ranks(name: str, left: Shape, right: Shape) -> None:
    ranks = len(left), len(right)
    if name in RANKS and (ranks != (RANKS[name],) * 2 or left[:-2] != right[:-2]):
        wanted = "matrices" if RANKS[name] == 2 else "3-D tensors with the same batch size"
    elif name == "addmv" and ranks != (2, 1):
        wanted = "a matrix and a vector"
    elif not all(ranks):
        wanted = "tensors of at least one dimension"
    elif name == "linear" and ranks[1] > 2:
        wanted = "an input and a weight of at most two dimensions"
    else:
        return
    raise rejected(f"{name}(): expected {wanted}, but got shapes {list(left)} and {list(right)}")


def check_sampled_shapes(name: str, sparse: Shape, left: Shape, right: Shape) -> None:
    """The factors have the same batch dimensions. The sparse tensor has them too, or none."""
    batch = left[:-2]
    wanted = (*batch, sparse[-2], *left[-1:]), (*batch, *left[-1:], sparse[-1])
    if (left, right) != wanted or sparse[:-2] not in ((), batch):
        raise rejected(f"{name}(): {list(left)} @ {list(right)} is not {list(sparse)}")
