"""Who ran the calls of each operator during some periods, and why not we."""

import textwrap
from collections import Counter, OrderedDict
from typing import Any

import yaml
from tabulate import tabulate

from ..registry import ALL_NAMES
from ..runtime import device
from . import counts

WIDTH = 100
MOST_PERIODS = 32  # that a tally keeps before it adds them up
_UNBROKEN: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}


class Report(dict[str, dict[str, Any]]):
    """{"gather": {"gems": 3, "native": 1, "reasons": {"torch.complex64 data": 1}}}, which prints as a table."""

    def __str__(self) -> str:
        if not self:
            reason = device.why_off()
            return f"flag_gems is off: {reason}." if reason else "No call reached an operator of flag_gems."
        rows = [(name, row["gems"], row["native"]) for name, row in self.items()]
        return "\n\n".join([tabulate(rows, ["calls of", "flag_gems", "PyTorch"]), *self.explanations()])

    def explanations(self) -> list[str]:
        """A paragraph for each reason why PyTorch ran some calls."""
        return [
            textwrap.fill(f"{name}: PyTorch ran {calls} call{'s' * (calls != 1)}. Reason: {why}", WIDTH, **_UNBROKEN)
            for name, row in self.items()
            for why, calls in row["reasons"].items()
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        """It is saved as the kind of dict that `torch.load` accepts, which any program can read."""
        return OrderedDict, (), None, None, iter(self.items())


for dumper in (yaml.SafeDumper, yaml.Dumper):
    yaml.add_representer(Report, dumper.represent_dict, dumper)


class Tally:
    """Counts calls while it runs. Starting or stopping it twice does nothing more. The caller serialises this."""

    _counted: Counter[counts.Outcome] | None = None  # in the earlier periods
    _ended: tuple[tuple[bytes, bytes], ...] = ()  # snapshots around the later ones
    _start: bytes | None = None

    def start(self) -> None:
        if self._start is None:
            if len(self._ended) >= MOST_PERIODS:
                vars(self).update(_counted=self._so_far(), _ended=())
            self._start = counts.snapshot()

    def stop(self) -> None:
        if self._start is not None:
            self._ended, self._start = (*self._ended, (self._start, counts.snapshot())), None

    def report(self) -> Report:
        counted, found = self._so_far(), Report()
        for name in ALL_NAMES:
            if reasons := {reason: calls for (owner, reason), calls in counted.items() if owner == name}:
                found[name] = {"gems": reasons.pop(None, 0), "native": sum(reasons.values()), "reasons": reasons}
        return found

    def _so_far(self) -> Counter[counts.Outcome]:
        running = [] if self._start is None else [(self._start, counts.snapshot())]
        return counts.added_in([*self._ended, *running]) + Counter(self._counted)
