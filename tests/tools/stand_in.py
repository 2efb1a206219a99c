"""As much of upstream's repository as an export touches. It has `gather_backward`, and lacks the other operators."""

import textwrap

from ..accuracy_utils import DEVICE, ROOT, UNMEASURED, run_python
from .repositories import write

FILES = {
    ".gitignore": "__pycache__/\n.pytest_cache/\n",
    "conf/operators.yaml": """\
        ops:
          - id: gather
            stages:
              - stable: '2.2'
          - id: zeros
            stages:
              - alpha: '5.10'
    """,
    "src/flag_gems/__init__.py": f"""\
        from flag_gems.ops import *

        device = "{DEVICE}"
        _FULL_CONFIG = (
            ("gather", gather),
            (
                "gather_backward",
                gather_backward,
            ),
            ("take", gather),
        )
    """,
    "src/flag_gems/ops/__init__.py": """\
        from flag_gems.ops.gather import gather, gather_backward

        __all__ = [
            "gather",
            "gather_backward",
        ]
    """,
    "src/flag_gems/ops/gather.py": """\
        import logging
        import operator

        import torch

        logger = logging.getLogger(__name__)


        def checked(index):
            return index.long()


        def _add_slowly(out, dim, index, grad):
            return out.scatter_add_(dim, index, grad)


        def gather_backward(grad, self, dim, index, sparse_grad):
            return _add_slowly(torch.zeros_like(self), operator.index(dim), checked(index), grad)


        def gather(inp, dim, index):
            logger.debug("GEMS GATHER")
            return inp.take_along_dim(checked(index), dim)
    """,
    "src/flag_gems/runtime.py": """\
        import contextlib, types, torch

        on_cpu = types.SimpleNamespace(device=contextlib.nullcontext)
        torch_device_fn = torch.cuda if torch.cuda.is_available() else on_cpu
    """,
    "src/flag_gems/utils.py": "def libentry():\n    return lambda kernel: kernel\n",
    "tests/__init__.py": "",
    "tests/conftest.py": "import repairs  # of the interpreter, for the kernels of any flag_gems\n",
    "tests/accuracy_utils.py": """
        import torch

        FLOAT_DTYPES = [torch.float16, torch.float32, torch.bfloat16]

        def to_reference(inp, upcast=False):
            return inp.double() if upcast else inp

        def gems_assert_close(res, ref, dtype):
            torch.testing.assert_close(res, ref.to(dtype))

        def gems_assert_equal(res, ref, equal_nan=False):
            torch.testing.assert_close(res, ref, rtol=0, atol=0, equal_nan=equal_nan)
    """,
    "benchmark/__init__.py": "",
    "benchmark/base.py": """
        import flag_gems, torch

        class GenericBenchmark2DOnly:
            def __init__(self, op_name, torch_op, input_fn, dtypes):
                self.torch_op, self.input_fn = torch_op, input_fn

            def run(self):
                shapes = (9,), (4, 3, 2)
                cases = [case for shape in shapes for case in self.input_fn(shape, torch.float32, flag_gems.device)]
                cases = [case if isinstance(case[-1], dict) else (*case, {}) for case in cases]
                assert [self.torch_op(*args, **kwargs) for *args, kwargs in cases]
    """,
}


def write_stand_in(folder):
    write(folder, {path: textwrap.dedent(text) for path, text in FILES.items()})
    (folder / "src" / "repairs").symlink_to(ROOT / "src" / "flag_gems" / "runtime")
    return folder


def run_in(upstream, *arguments, **options):
    return run_python(*arguments, cwd=upstream, PYTHONPATH=str(upstream / "src"), **UNMEASURED, **options)
