"""Who ran the calls of each operator during some periods, and why not we."""

from collections import OrderedDict
from typing import Any

import yaml
from tabulate import tabulate

from ..registry import NAMES
from . import counts


class Report(dict[str, dict[str, Any]]):
    """{"gather": {"gems": 3, "native": 1, "reasons": {"torch.complex64 data": 1}}}, which prints as a table."""

    def __str__(self) -> str:
        if not self:
            return "No call reached an operator of flag_gems."
        rows = [
            (name, row["gems"], row["native"], "\n".join(f"{calls} for {why}" for why, calls in row["reasons"].items()))
            for name, row in self.items()
        ]
        return tabulate(rows, ["operator", "gems", "native", "why native"])

    def __reduce__(self) -> tuple[Any, ...]:
        """It is saved as the kind of dict that `torch.load` accepts, which any program can read."""
        return OrderedDict, (), None, None, iter(self.items())


for dumper in (yaml.SafeDumper, yaml.Dumper):
    yaml.add_representer(Report, dumper.represent_dict, dumper)


class Tally:
    """Counts calls while it runs. Starting or stopping it twice does nothing more. The caller serialises this."""

    def __init__(self) -> None:
        self._counted: dict[counts.Outcome, int] = {}  # in the periods that have ended
        self._totals_at_start: dict[counts.Outcome, int] | None = None

    def start(self) -> None:
        if self._totals_at_start is None:
            self._totals_at_start = counts.totals()

    def stop(self) -> None:
        self._counted, self._totals_at_start = self._so_far(), None

    def report(self) -> Report:
        counted, found = self._so_far(), Report()
        for name in dict.fromkeys([*NAMES, *[owner for owner, _ in counted]]):  # fused operators last
            reasons = {reason: calls for (owner, reason), calls in counted.items() if owner == name and calls}
            if reasons:
                found[name] = {"gems": reasons.pop(None, 0), "native": sum(reasons.values()), "reasons": reasons}
        return found

    def _so_far(self) -> dict[counts.Outcome, int]:
        earlier, start = self._counted, self._totals_at_start
        if start is None:
            return earlier
        return {key: earlier.get(key, 0) + total - start.get(key, 0) for key, total in counts.totals().items()}
