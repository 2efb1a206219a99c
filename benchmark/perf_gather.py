"""gather, and the comparison of FlagGems PR 363 for its backward."""

import pytest
import torch

import flag_gems

from .cases import Case, randint, randn

# The 21 rows of the PR's table: input shape, dim, index shape.
PR_363 = {
    torch.float16: [
        ((64, 64), 0, (9, 33)),
        ((256, 256), 0, (254, 231)),
        ((1024, 1024), 1, (778, 430)),
        ((4096, 4096), 0, (3997, 233)),
        ((1024, 65536), 1, (887, 277)),
        ((1024, 256), 1, (546, 118)),
        ((1024, 4096), 0, (651, 251)),
    ],
    torch.float32: [
        ((64, 64), 0, (4, 2)),
        ((256, 256), 1, (111, 217)),
        ((1024, 1024), 0, (455, 897)),
        ((4096, 4096), 1, (1910, 2832)),
        ((1024, 65536), 0, (449, 60242)),
        ((1024, 256), 1, (45, 214)),
        ((1024, 4096), 0, (381, 2429)),
    ],
    torch.bfloat16: [
        ((64, 64), 0, (43, 55)),
        ((256, 256), 0, (156, 146)),
        ((1024, 1024), 1, (806, 71)),
        ((4096, 4096), 1, (1989, 3312)),
        ((1024, 65536), 1, (355, 48120)),
        ((1024, 256), 1, (178, 225)),
        ((1024, 4096), 0, (336, 3222)),
    ],
}
FORWARD = [
    ((4096, 4096), 1, (4096, 4096)),
    ((1024, 65536), 0, (449, 60242)),
    ((8192, 128256), 1, (8192, 1)),
]
SMALL = [((6, 5), 0, (4, 3))]


def drawn_as_in_the_pr(shape):
    return shape, int(torch.randint(len(shape), ())), [1 + int(torch.randint(size, ())) for size in shape]


def starts_of_permutations(bound, shape, dim):
    full = [bound if axis == dim else size for axis, size in enumerate(shape)]
    return torch.rand(full, device=flag_gems.device).argsort(dim).narrow(dim, 0, shape[dim]).contiguous()


@pytest.mark.gather
def test_gather(bench):
    def case(dtype, shape, dim, index_shape):
        inp, index = randn(*shape, dtype=dtype), randint(shape[dim], *index_shape)
        out_bytes = index.numel() * dtype.itemsize
        return Case(torch.gather, (inp, dim, index), moved_bytes=index.nbytes + out_bytes + min(out_bytes, inp.nbytes))

    bench.run("gather", case, FORWARD, small=SMALL, from_shape=drawn_as_in_the_pr)


@pytest.mark.gather_backward
def test_gather_backward_as_in_pr_363(bench):
    def case(dtype, shape, dim, index_shape):
        inp, grad = randn(*shape, dtype=dtype), randn(*index_shape, dtype=dtype)
        index = starts_of_permutations(shape[dim], index_shape, dim)
        return Case(torch.gather, (inp, dim, index), grad, moved_bytes=grad.nbytes + index.nbytes + inp.nbytes)

    title = "gather_backward backward"
    bench.run("gather_backward", case, PR_363, small=SMALL, from_shape=drawn_as_in_the_pr, title=title)


@pytest.mark.gather_backward
def test_gather_backward_alone(bench):
    def case(dtype, shape, dim, index_shape):
        grad, inp = randn(*index_shape, dtype=dtype), randn(*shape, dtype=dtype)
        index = randint(shape[dim], *index_shape)
        moved = grad.nbytes + index.nbytes + inp.nbytes
        return Case(torch.ops.aten.gather_backward, (grad, inp, dim, index, False), moved_bytes=moved)

    bench.run("gather_backward", case, PR_363, small=SMALL, from_shape=drawn_as_in_the_pr)
