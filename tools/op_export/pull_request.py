"""The files and the text of one operator's pull request."""

import textwrap
from pathlib import Path

import torch
import yaml

from flag_gems.runtime.compat import dispatcher
from flag_gems.sample_calls import entry_of, traits_of
from perf_report.records import Record

from . import templates, timing
from .checkout import Checkout
from .definitions import extended
from .formatting import LICENCE, formatted
from .offer import Offer, sample_code

NEXT_RELEASE = "5.4"  # of upstream, where no checkout tells
REVIEWED_DTYPES = torch.float16, torch.float32, torch.bfloat16


# of the pull request


def dtypes_of(name: str) -> list[torch.dtype]:
    return [dtype for dtype in REVIEWED_DTYPES if dtype in traits_of(name).dtypes] or list(traits_of(name).dtypes[:1])


def export(
    offer: Offer, checkout: Checkout | None, record: Record | None, issue: str | None
) -> tuple[dict[str, str], str]:
    """Files by their path, and the text. Without a checkout it is an addition, and the text has its registry lines."""
    path = f"src/flag_gems/ops/{offer.name}.py"
    files = {path: offer.code, **_test_and_benchmark(offer)}
    release = (checkout and checkout.newest_release()) or NEXT_RELEASE
    entries = {
        name: _entry(name, offer.summary(name), overloads, release) for name, overloads in offer.overloads.items()
    }
    replaced, registry_lines = {name: checkout and checkout.file_of(name) for name in offer.overloads}, ""
    if checkout:
        for name, overloads in offer.overloads.items():
            if earlier := replaced[name]:
                checkout.retire(name, earlier, offer.name)
            else:
                checkout.register(name, offer.name, overloads, entries[name])
        for file, code in files.items():
            checkout.add(file, code)
        files = checkout.edited
    else:
        rows = [f'    ("{overload}", {name}),' for name, overloads in offer.overloads.items() for overload in overloads]
        lines = {"functions": ", ".join(offer.overloads), "rows": "\n".join(rows), "entry": "\n".join(entries.values())}
        registry_lines = templates.REGISTRY_LINES.format(name=offer.name, **lines)

    changes = [
        f"Replaces `{name}` of `{Path(earlier).name}`, and keeps its registry rows and tests."
        if earlier
        else f"Adds `{name}`."
        for name, earlier in replaced.items()
    ]
    lead, _, remarks = offer.reason.partition("\n\n")
    formula = f"```\n{offer.summary(offer.name)}\n```"
    text = templates.PULL_REQUEST.format(
        change="Performance Optimization" if any(replaced.values()) else "New Feature",
        description="\n\n".join(filter(None, [_unwrapped(lead), " ".join(changes), formula, _unwrapped(remarks)])),
        issue=issue or "None.",
        answers_issue="x" if issue else " ",
        performance=timing.section(record) if record else templates.NOT_MEASURED,
    )
    return files, text + registry_lines


def _unwrapped(text: str) -> str:
    """GitHub keeps a pull request's line breaks."""
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in text.split("\n\n"))


def _test_and_benchmark(offer: Offer) -> dict[str, str]:
    test, benchmark = LICENCE, LICENCE
    for name, (overload, *_) in offer.overloads.items():
        has_more_results = len(dispatcher.overload_named(overload)._schema.returns) > 1  # which depend on the device
        fields = {
            "name": name,
            "marker": name.lstrip("_"),
            "dtypes": dtypes_of(name),
            "first": "[0]" * has_more_results,
        }
        fields |= {"inputs": sample_code(name), "input_fn": entry_of(name).__name__}
        test = extended(test, templates.TEST.format(**fields), "the test")
        benchmark = extended(benchmark, templates.BENCHMARK.format(**fields), "the benchmark")
    test = extended(test, offer.tests, "the test")
    return {f"tests/test_{offer.name}.py": formatted(test), f"benchmark/test_{offer.name}.py": formatted(benchmark)}


def _entry(name: str, summary: str, overloads: list[str], release: str) -> str:
    """For conf/operators.yaml, whose lists are indented."""
    entry: dict[str, object] = {"id": name.lstrip("_"), "description": summary, "for": overloads}
    entry |= {"labels": ["aten"], "kind": ["Tensor"], "stages": [{"alpha": release}]}
    text = yaml.safe_dump([entry], sort_keys=False, allow_unicode=True, width=1000)
    return textwrap.indent(text.replace("\n  - ", "\n    - "), "  ").rstrip()
