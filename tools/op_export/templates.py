"""The text of an exported test, benchmark and pull request, in upstream's conventions."""

LICENCE = """\
# Copyright 2026 FlagOS Contributors
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.
"""

TEST = """\
{imports}
import pytest

import flag_gems

from .accuracy_utils import FLOAT_DTYPES, gems_assert_close, to_reference

SHAPES = [(32, 8), (129, 5, 13), (1024, 256)]
{inputs}


def reference_of(argument):
    if isinstance(argument, list):
        return [reference_of(item) for item in argument]
    if isinstance(argument, torch.Tensor):
        return to_reference(argument.clone(), upcast=argument.is_floating_point())
    return argument


@pytest.mark.{marker}
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_accuracy_{marker}(shape, dtype):
    torch.manual_seed(0)
    for arguments in {input_fn}(shape, dtype, flag_gems.device):
        args = [item for item in arguments if not isinstance(item, dict)]
        kwargs = arguments[-1] if isinstance(arguments[-1], dict) else {{}}
        ref_out = torch.ops.aten.{name}(*map(reference_of, args), **kwargs)
        res_out = flag_gems.{name}(*args, **kwargs)
        gems_assert_close(res_out{first}, ref_out{first}, dtype)
"""

BENCHMARK = """\
{imports}
import pytest

from . import base
{inputs}


@pytest.mark.{marker}
def test_{marker}():
    base.GenericBenchmark(
        op_name="{name}",
        torch_op=torch.ops.aten.{name},
        input_fn={input_fn},
        dtypes=[torch.float16, torch.float32, torch.bfloat16],
    ).run()
"""

PULL_REQUEST = """\
### PR Category

Operator

### Type of Change

{change}

### Description

{description}

### Issue

{issue}

### Progress

- [ ] The change has been reviewed.
- [{answers_issue}] The change answers an issue.
- [x] The change is covered by a unit test.

{performance}"""

REGISTRY_LINES = """
<!-- Add the lines below to the three registry files, then leave them out of the pull request's text. -->

### Registry lines

`src/flag_gems/ops/__init__.py`, among the imports:

```python
from flag_gems.ops.{name} import {name}
```

and in its `__all__`:

```python
    "{name}",
```

`src/flag_gems/__init__.py`, in `_FULL_CONFIG`:

```python
{rows}
```

`conf/operators.yaml`, under `ops`. Make `labels` and `kind` agree with the entries around it:

```yaml
{entry}
```
"""

NOT_MEASURED = """\
### Performance

Not measured yet. Run `pytest -s benchmark -m {marker}` on a GPU, and put its tables and the card's name here.
"""

# Upstream's tests that an export cannot pass.
FAILING_TESTS = {
    "index_add_": (
        "`test_index_add_invalid_index[True]` expects an `AssertionError` on the host, for which every call would have "
        "to wait for the device. Like PyTorch's, this kernel raises a device-side assert. That ends the CUDA context, "
        "so the test must be dropped, or run in a process of its own."
    ),
}
