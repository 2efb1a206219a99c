"""`include` and `exclude`, as lists and as files."""

from pathlib import Path

import pytest
import torch

import flag_gems
from flag_gems.dispatch import state
from flag_gems.registry import NAMES

from ..accuracy_utils import DEVICE, data, indices


def in_force(**filters):
    with flag_gems.use_gems(**filters):
        return flag_gems.all_registered_ops()


def test_names_select_functions():
    assert in_force(include=["scatter_"]) == ["scatter_"]
    assert set(NAMES) - set(in_force(exclude=("scatter",))) == {"scatter"}
    assert in_force(include={"gather"}, exclude=["gather"]) == ["gather"]
    assert "gather" not in in_force(include=[], exclude=["gather"])
    assert in_force(include="default") == in_force(exclude="default") == list(NAMES)


def test_unknown_names_warn_once_with_the_nearest():
    upstream_only = [f"op{number}" for number in range(300)]
    with pytest.warns(UserWarning, match=r"'gahter' \(did you mean 'gather'\?\).* and 291 more") as caught:
        assert in_force(include=[*upstream_only, "gahter", "scatter"]) == ["scatter"]
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(UserWarning, match="softmax"):
        assert in_force(include=["softmax"]) == []


@pytest.mark.parametrize(
    "content",
    [
        b"include:\n  - gather\n  - scatter\nexclude:\n  - gather\n",
        b"\xef\xbb\xbfinclude:\r\n- gather  # hot\r\n-\r\n- 'scatter '\r\n",
        "include: [gather, scatter]".encode("utf-16"),
        b"- gather\n- scatter",
        b"# caf\xe9\ninclude:\n\t- gather\n\t- scatter\n",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    path = tmp_path / "ops.yaml"
    path.write_bytes(content)
    assert in_force(include=str(path)) == in_force(include=path) == ["gather", "scatter"]


def test_a_file_without_the_list_that_was_asked_for_warns(tmp_path):
    path = tmp_path / "ops.yaml"
    path.write_text("exclude: [gather]")
    assert "gather" not in in_force(exclude=path)
    with pytest.warns(UserWarning, match="no 'include:' list"):
        assert in_force(include=path) == list(NAMES)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("include: [gather", "not valid YAML"),
        ("", "holds nothing"),
        ("incldue: [gather]", "incldue"),
        ("include: gather", "must be a list"),
        ("include: [{gather: 1}]", "must be a list"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(tmp_path, content, cause):
    path = tmp_path / "broken.yaml"
    path.write_text(content)
    with pytest.raises(ValueError, match=rf"broken\.yaml.*{cause}"):
        flag_gems.use_gems(include=path)


@pytest.mark.parametrize(
    ("content", "cause", "names"),
    [
        ("include:\n#  - gather\n", "an empty 'include:' list", NAMES),
        ("[]", "an empty 'include:' list", NAMES),
        ("include: [gather]\nexclude: []\ninclude: [take]", "2 'include:' keys", ["take"]),
    ],
)
def test_a_list_that_is_emptied_or_replaced_warns(tmp_path, content, cause, names):
    path = tmp_path / "ops.yaml"
    path.write_text(content)
    with pytest.warns(UserWarning, match=rf"ops\.yaml has {cause}") as caught:
        assert in_force(include=path) == list(names)
    assert [warning.filename for warning in caught] == [__file__]


def test_other_mistakes():
    with pytest.raises(FileNotFoundError, match=r"missing\.yaml: No such file"):
        flag_gems.use_gems(exclude="missing.yaml")
    with pytest.raises(FileNotFoundError, match=r"pass \['gather'\]"):
        flag_gems.use_gems(include="gather")
    with pytest.raises(TypeError, match="as strings"):
        flag_gems.use_gems(include=[flag_gems.gather])
    with pytest.raises(TypeError, match="not both"):
        flag_gems.use_gems(exclude=[], unused=[])


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)) + "include: *a9"


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (LAUGHS, "10,000 values"),
        ("include: " + "[" * 5000 + "]" * 5000, "20 levels"),
        ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "20 levels"),
        ("include: &self [*self]", "20 levels"),
        ("include:\n" + "- gather\n" * 100_000, "256 KB"),
        ("include: [" + "a," * 100_000 + "]", "10,000 values"),
    ],
    ids=["aliases", "levels", "levels by aliases", "a cycle", "bytes", "names"],
)
def test_a_file_past_a_limit_is_refused_with_that_limit(text, limit, tmp_path):
    (tmp_path / "list.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"list.yaml .* the limit of {limit}"):
        flag_gems.use_gems(include=tmp_path / "list.yaml")


def test_enable_takes_what_a_context_takes():
    x, index = data((4,)), indices(4, (3,))
    try:
        flag_gems.enable(exclude=["index"])
        assert flag_gems.all_registered_ops() == [name for name in NAMES if name != "index"]
        for enable in flag_gems.enable, flag_gems.only_enable:
            enable(include=["take"], strict=True)
            assert flag_gems.all_registered_ops() == ["take"]
            with pytest.raises(flag_gems.FallbackError, match="complex64"):
                x.cfloat().take(index)
    finally:
        flag_gems.disable()


@pytest.mark.parametrize("enable", [flag_gems.enable, flag_gems.only_enable])
@pytest.mark.parametrize("given", [["index"], "ops.yaml", Path("ops.yaml")], ids=repr)
def test_a_filter_in_the_place_of_upstreams_library_is_refused(enable, given):
    with pytest.raises(TypeError, match=r"Write .*include=\.\.\."):
        enable(given)
    assert not state.is_open()


@pytest.mark.filterwarnings("error:flag_gems ignores unknown")
@pytest.mark.parametrize("name", ["gather_reduce", "block_sparse_linear"])
@pytest.mark.usefixtures("either_executor")
def test_an_operator_that_needs_no_context_is_on_unless_it_is_excluded(name, launches):
    x, index = data((4, 4)).requires_grad_(), indices(4, (9,))
    layer = flag_gems.modules.BlockSparseLinear.from_dense(torch.nn.Linear(4, 4, device=x.device), 2)

    def results():
        out = layer(x) if name == "block_sparse_linear" else flag_gems.fused.gather_reduce(x, index, index, 4)
        return out, torch.autograd.grad(out.sum(), x)

    with flag_gems.use_gems(exclude=[name, *NAMES]) as gems:
        expected = results()
    assert (gems.report(), launches) == ({}, [])
    for included in name, "take":
        with flag_gems.use_gems(include=[included]) as gems:
            torch.testing.assert_close(results(), expected)
        assert gems.report()[name]["gems"] >= 2


@pytest.mark.skipif(DEVICE != "cpu", reason="PyTorch has this reduction only on the CPU")
@pytest.mark.filterwarnings("error:flag_gems ignores unknown")
def test_excluding_any_name_of_a_report_takes_its_calls_away():
    x, index, matrix = data((4, 4)).requires_grad_(), indices(4, (9,)), torch.eye(4).to_sparse_csr()

    def report(excluded):
        with flag_gems.use_gems(exclude=excluded) as gems:
            products = torch.sparse.mm(matrix, x, "amax"), matrix @ x, torch.sparse.sampled_addmm(matrix, x, x).values()
            rows = x[index], flag_gems.fused.gather_reduce(x, index, index, 4)
            sum(term.sum() for term in (*products, *rows)).backward()
            x.detach() + torch.sparse_coo_tensor(index[None], rows[0].detach(), x.shape).coalesce()
        return gems.report()

    assert len(names := list(report([]))) >= 9
    assert [name for name in names if name in report([name])] == []
