"""The text of an exported test, benchmark and pull request, in upstream's conventions."""

TEST = """\
import pytest

import flag_gems

from . import accuracy_utils as utils
{inputs}


def reference_of(argument):
    if isinstance(argument, list):
        return [reference_of(item) for item in argument]
    if isinstance(argument, torch.Tensor):
        return utils.to_reference(argument.clone(), argument.is_floating_point())
    return argument


@pytest.mark.{marker}
@pytest.mark.parametrize("shape", [(32, 8), (129, 5, 13), (1024, 256)])
@pytest.mark.parametrize("dtype", {dtypes})
def test_{marker}_samples(shape, dtype):
    torch.manual_seed(0)
    for arguments in {input_fn}(shape, dtype, flag_gems.device):
        args = [item for item in arguments if not isinstance(item, dict)]
        kwargs = arguments[-1] if isinstance(arguments[-1], dict) else {{}}
        ref_out = torch.ops.aten.{name}(*map(reference_of, args), **kwargs)
        res_out = flag_gems.{name}(*args, **kwargs)
        utils.gems_assert_close(res_out{first}, ref_out{first}, dtype)
"""

BENCHMARK = """\
import pytest

from . import base
{inputs}


@pytest.mark.{marker}
def test_{marker}_samples():
    base.GenericBenchmark2DOnly(
        op_name="{name}",
        torch_op=torch.ops.aten.{name},
        input_fn={input_fn},
        dtypes={dtypes},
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

`src/flag_gems/ops/__init__.py`, among the imports, and each name also in its `__all__`:

```python
from flag_gems.ops.{name} import {functions}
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

Not measured yet. `make export` fills this section on a machine with a GPU.
"""
