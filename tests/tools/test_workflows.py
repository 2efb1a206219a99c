"""The safety rules of .github/workflows, which actionlint does not know."""

import re

import pytest
import yaml

from ..accuracy_utils import ROOT

WORKFLOWS = {path.name: yaml.safe_load(path.read_bytes()) for path in (ROOT / ".github" / "workflows").glob("*.yml")}


def steps(workflow):
    return [step for job in workflow["jobs"].values() for step in job["steps"]]


@pytest.mark.parametrize("name", sorted(WORKFLOWS))
def test_a_workflow_can_only_read(name):
    workflow = WORKFLOWS[name]
    assert workflow["permissions"] == {"contents": "read"}
    assert not [job for job in workflow["jobs"].values() if "permissions" in job]
    checkouts = [step for step in steps(workflow) if step.get("uses", "").startswith("actions/checkout")]
    assert {step["with"]["persist-credentials"] for step in checkouts} == {False}


@pytest.mark.parametrize("name", sorted(WORKFLOWS))
def test_commands_are_make_targets_with_no_text_pasted_in(name):
    commands = "\n".join(step.get("run", "") for step in steps(WORKFLOWS[name]))
    assert "${{" not in commands
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert set() < set(re.findall(r"\bmake ([\w-]+)", commands)) <= targets


@pytest.mark.parametrize("name", sorted(WORKFLOWS))
def test_only_a_maintainer_reaches_our_own_runner(name):
    workflow = WORKFLOWS[name]
    is_hosted = all(job["runs-on"] == "ubuntu-latest" for job in workflow["jobs"].values())
    triggers = set(workflow[True])  # YAML reads `on` as true
    assert triggers <= ({"push", "pull_request"} if is_hosted else {"workflow_dispatch"})


def test_a_gpu_run_waits_its_turn():
    """A concurrency group keeps one waiting run, and cancels it for the next. The runner's own queue keeps all."""
    workflow = WORKFLOWS["gpu.yml"]
    assert not [part for part in (workflow, *workflow["jobs"].values()) if "concurrency" in part]
