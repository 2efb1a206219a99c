"""What `compare` found, and how it prints."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tabulate import tabulate

from ..dispatch.reports import Report
from ..registry import ALL_NAMES
from ..runtime import device

LOSS = 1.1  # an operator has lost if it takes this many times PyTorch's time
JITTER_US = 1  # and, for each call, more than this longer on the device
NO_CHANGE, LITTLE = 0.02, 0.1  # as shares of a step
BUSY = 0.7  # a GPU that works for less of a step waits for the host
SIDES, LONGEST_BAR = ("PyTorch", "flag_gems"), 40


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
    reach: float = 0  # the share of PyTorch's device time in work that we can take over
    busy: float = 0  # the share of PyTorch's step in which the GPU works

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

    @property
    def verdict(self) -> str:
        """One line."""
        if self.speedup is None:
            return f"flag_gems.compare cannot time a step {'while it is off' if device.GPU_COUNT else 'without a GPU'}."
        figure = f"{self.speedup:.2f} times as fast as PyTorch (+- {self.noise:.2f})"
        if self.speedup + self.noise < 1 - NO_CHANGE:
            return f"Slower: with flag_gems, this step runs {figure}."
        if self.speedup - self.noise > 1 + LITTLE:
            return f"Faster: with flag_gems, this step runs {figure}."
        if self.reach < LITTLE or self.busy < BUSY:
            cause = "indexing is a small part of this step" if self.reach < LITTLE else "this step waits for the host"
            return f"There is little to gain, because {cause}. It runs {figure}."
        is_faster = self.speedup - self.noise > 1 + NO_CHANGE
        return f"{'A little faster' if is_faster else 'No clear change'}: with flag_gems, this step runs {figure}."

    def __repr__(self) -> str:
        if self.native is None or self.gems is None:
            return f"{self.verdict}\n\n{self.report}"
        parts = [self.verdict, _bars(self.native, self.gems), self._limits()]
        parts += [self._operators_table(), *self.report.explanations()] if self.operators else [str(self.report)]
        if self.losers:
            parts.append(f"Slower than PyTorch: {', '.join(self.losers)}. To turn that off: exclude={self.exclude}")
        return "\n\n".join(parts)

    def _limits(self) -> str:
        lines = [f"Our operators can reach {self.reach:.0%} of the step's device time."]
        lines.append(f"Without them, the GPU is busy for {self.busy:.0%} of the step.")
        if self.busy < BUSY:
            lines.append("The step waits for the host, so there is little to gain from faster kernels.")
            lines.append("Try larger batches, or CUDA graphs.")
        return "\n".join(lines)

    def _operators_table(self) -> str:
        rows = [
            (name, native.calls, ours.calls, native.device_us, ours.device_us, native.host_us, ours.host_us)
            for name, (native, ours) in self.operators.items()
        ]
        headers = [f"{what}\n{side}" for what in ("calls", "device us", "host us") for side in SIDES]
        return tabulate(rows, ["in a step", *headers], floatfmt=("", ".4g", ".4g", *[".1f"] * 4))


def _bars(native: Side, gems: Side) -> str:
    rows = []
    for title, unit, *amounts in zip(
        ("Step time", "Peak memory"), ("{:.2f} ms", "{:.0f} MB"), native, gems, strict=True
    ):
        for heading, side, amount in zip((title, ""), SIDES, amounts, strict=True):
            rows.append((heading, side, "#" * round(LONGEST_BAR * amount / (max(amounts) or 1)), unit.format(amount)))
    return tabulate(rows, tablefmt="plain", colalign=("left", "left", "left", "right"))
