"""How a kernel finds its way among many embedding tables, each of which is a tensor of its own.

A feature is a batch of bags that all read one table. Bags are numbered feature by feature. The rows of all tables are
numbered end to end, and such a number is a key.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.operand import Pointer


class Feature(NamedTuple):
    """A row of the int64 matrix of facts."""

    rows: int
    width: int
    padding: int  # an id that is left out, or -1
    is_mean: int
    start: int  # its first column in the result
    table: int
    first_key: int


FACTS = tl.constexpr(len(Feature._fields))
ROWS, WIDTH, PADDING, IS_MEAN, START, TABLE, FIRST_KEY = map(tl.constexpr, range(FACTS.value))


class Extents(NamedTuple):
    """What a planner knows of the tables, which all are contiguous and aligned."""

    features: int
    tables: int
    keys: int
    largest: int  # table, in elements
    width: int  # of the result
    widest: int
    granule: int  # which divides every width

    @property
    def mean_width(self) -> int:
        """A whole number of granules. Threads are laid out for it, and wider tables take several strips."""
        return self.width // self.features // self.granule * self.granule


class Features(NamedTuple):
    facts: Pointer
    addresses: Pointer | None  # int64, of each feature's table
    batch: int
    width: int  # of the result


@triton.jit
def fact(features: tl.tuple, bag: tl.tensor, FIELD: tl.constexpr, live: tl.tensor) -> tl.tensor:
    """Of each bag's feature."""
    found = tl.load(features.facts + bag // features.batch * FACTS + FIELD, mask=live, other=0)
    return found.to(features.batch.dtype)


@triton.jit
def table_of(features: tl.tuple, bag: tl.tensor, like: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Pointers of the type of `like`."""
    return tl.load(features.addresses + bag // features.batch, mask=live, other=0).to(like.dtype)


@triton.jit
def place_of(features: tl.tuple, bag: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Where each bag's row begins in the result, or in its gradient."""
    return bag.to(features.batch.dtype) % features.batch * features.width + fact(features, bag, START, live)
