"""An operator's first sample, from small to large. A whole run takes only operators without another benchmark."""

import pytest

from flag_gems.registry import NAMES
from flag_gems.sample_calls import calls_of, traits_of

from .cases import Case
from .harness import marked

SHAPES = [[(64, 64)], [(512, 512)], [(1024, 1024)], [(2048, 1024)], [(4096, 4096)], [(200_000, 128)]]


@pytest.mark.parametrize("name", marked(NAMES))
def test_sample(bench, name):
    def case(dtype, shape):
        call = next(calls_of(name, shape, dtype))

        def function(*args):
            return call._replace(args=args).run()

        return Case(function, call.args, stand_in=Case(function, call.for_native().args))

    specs = dict.fromkeys(traits_of(name).dtypes, SHAPES)
    bench.run(name, case, specs, small=[[(6, 4)]], from_shape=lambda shape: [shape])
