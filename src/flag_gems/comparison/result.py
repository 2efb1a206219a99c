"""What `compare` found, and how it prints."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tabulate import tabulate

from ..dispatch.reports import Report
from ..registry import ALL_NAMES

LOSS = 1.1  # an operator has lost if it takes this many times PyTorch's time
JITTER_US = 1  # and, for each call, more than this longer on the device


class Side(NamedTuple):
    milliseconds: float  # of a step, by the wall
    peak_megabytes: float


@dataclass
class Cost:
    """An operator's share of one step."""

    calls: float = 0
    device_us: float = 0
    host_us: float = 0
    names: set[str] = field(default_factory=set)  # the functions that these calls went through


@dataclass(frozen=True, repr=False)
class Comparison:
    """Without a GPU it has only the report."""

    report: Report  # of one step
    native: Side | None = None
    gems: Side | None = None
    speedup: float | None = None
    noise: float = 0  # the speedup lies within this of the figure, with about 95% confidence
    operators: dict[str, tuple[Cost, Cost]] = field(default_factory=dict)  # PyTorch's, and ours
    excluded: frozenset[str] = frozenset()

    @property
    def losers(self) -> list[str]:
        """A step that waits for the device hides host time, so that counts only if the step is slower."""
        is_slower = self.speedup is not None and self.speedup + self.noise < 1
        return [
            name
            for name, (native, ours) in self.operators.items()
            if (native.calls and ours.calls)
            and (
                ours.device_us > max(LOSS * native.device_us, native.device_us + JITTER_US * ours.calls)
                or (is_slower and ours.host_us > LOSS * native.host_us)
            )
        ]

    @property
    def exclude(self) -> list[str]:
        """Leaves the losers to PyTorch. It also has the operators of ours that PyTorch builds them from."""
        names = self.excluded.union(*[cost.names for name in self.losers for cost in self.operators[name]])
        return [name for name in ALL_NAMES if name in names]

    def __repr__(self) -> str:
        if self.native is None or self.gems is None or self.speedup is None:
            return f"flag_gems.compare cannot time a step without a GPU.\n\n{self.report}"
        sides = [("native", *self.native), ("gems", *self.gems)]
        verdict = (
            "within the noise" if abs(self.speedup - 1) <= self.noise else "faster" if self.speedup > 1 else "slower"
        )
        parts = [
            tabulate(sides, ["", "step (ms)", "peak memory (MB)"], floatfmt=("", ".3f", ".0f")),
            f"Speedup: {self.speedup:.2f} +- {self.noise:.2f}, {verdict}",
            self._operators_table() if self.operators else str(self.report),
        ]
        parts += [
            f"{name}: {calls} of a step's calls went to native, for {why}"
            for name, row in self.report.items()
            for why, calls in row["reasons"].items()
        ]
        if self.losers:
            parts.append(f"Slower than native: {', '.join(self.losers)}. To leave them native: exclude={self.exclude}")
        return "\n\n".join(parts)

    def _operators_table(self) -> str:
        rows = [
            (name, native.calls, ours.calls, native.device_us, ours.device_us, native.host_us, ours.host_us)
            for name, (native, ours) in self.operators.items()
        ]
        headers = [f"{what}\n{side}" for what in ("calls", "device us", "host us") for side in ("native", "gems")]
        return tabulate(rows, ["in a step", *headers], floatfmt=("", ".4g", ".4g", *[".1f"] * 4))
