"""python -m flag_gems --version, and warmup"""

import sys

import pytest
import torch
import triton

import flag_gems
from flag_gems.__main__ import main
from flag_gems.commands import version, warmup
from flag_gems.runtime import build, cpp_executor, device


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["flag_gems", *arguments])
        return main(), *capsys.readouterr()

    return run


def test_the_version_comes_with_the_card_and_the_releases(command):
    status, out, _ = command("--version")
    card = torch.cuda.get_device_name() if device.GPU_COUNT else "interpreter"
    assert (status, out.splitlines()[0]) == (0, f"flag_gems {flag_gems.__version__}")
    assert all(word in out for word in (card, torch.__version__, triton.__version__))
    assert out.split()[-3:] == ["Turned", "off", "nothing"]


def without_an_executor(patch):
    patch.setattr(build, "_is_whole", lambda _: False)


CHANGES = {
    "everything, because FLAG_GEMS_DISABLE": lambda patch: patch.setenv("FLAG_GEMS_DISABLE", "1"),
    "executor, because FLAG_GEMS_EXECUTOR": lambda patch: patch.setenv("FLAG_GEMS_EXECUTOR", "python"),
    "executor, because it has not been built": without_an_executor,
    "executor, because there is no C++ compiler": lambda patch: (
        without_an_executor(patch),
        patch.setenv("PATH", ""),
        patch.delenv("CXX", raising=False),
    ),
    "release of Triton": lambda patch: patch.setattr(device, "KNOWN_TRITON", False),
    "release of torch": lambda patch: patch.setattr(version.dynamo, "is_known", lambda: False),
    "fusing in PyTorch Geometric": lambda patch: patch.setattr(version, "_release_of", {"torch_geometric": "9.0"}.get),
    "fusing in transformers": lambda patch: patch.setattr(version, "_release_of", {"transformers": "9.0"}.get),
}


@pytest.mark.parametrize("line", CHANGES)
def test_the_version_says_what_is_turned_off(line, command, monkeypatch):
    CHANGES[line](monkeypatch)
    assert line in command("--version")[1].partition("Turned off")[2]


def test_warming_up_runs_the_common_operators_with_a_progress_bar(command, monkeypatch):
    monkeypatch.setattr(warmup, "DTYPES", warmup.DTYPES[:1])
    monkeypatch.setattr(warmup, "SHAPES", warmup.SHAPES[:1])
    with flag_gems.use_gems() as gems:
        status, out, progress = command("warmup")
    assert {name for name, row in gems.report().items() if row["gems"]} >= set(warmup.COMMON)
    assert (status, "100%" in progress, triton.knobs.cache.dir in out) == (0, True, True)


def test_warming_up_without_a_gpu_builds_only_the_executor_and_fails_if_that_does(command, monkeypatch):
    monkeypatch.setattr(device, "INTERPRETED", False)
    monkeypatch.setattr(device, "GPU_COUNT", 0)
    status, out, progress = command("warmup")
    assert (status, "No kernel was compiled" in out, "1/1" in progress) == (0, True, True)
    monkeypatch.setattr(cpp_executor, "load", lambda _: None)
    assert command("warmup")[0] == 1


@pytest.mark.parametrize("arguments", [["warmup"], []])
def test_a_command_says_that_everything_is_off(arguments, command, monkeypatch):
    monkeypatch.setenv("FLAG_GEMS_DISABLE", "1")
    status, _, error = command(*arguments)
    assert (status, "FLAG_GEMS_DISABLE is set" in error) == (1, True)
