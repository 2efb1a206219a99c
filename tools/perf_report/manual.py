"""Keeps the tables in a page of the manual true to a committed record."""

import fnmatch
import re

from .comparison import Comparison
from .markdown import summarise, tabulate
from .records import RecordError


def refill(page: str, record_name: str, comparison: Comparison) -> str:
    """Rewrites what lies between each `<!-- RECORD_NAME: operator, dtype -->` and the next `<!-- end -->`.

    A marker may join tables: it names them with "; " between, or with wildcards. After "summary of ", each
    operator gets one row.
    """
    sections = {f"{section.table.operator}, {section.table.dtype}": section for section in comparison.sections}

    def filled(region: re.Match[str]) -> str:
        chosen, listed = [], region[2].removeprefix("summary of ")
        for wanted in [listed] if listed in sections else listed.split("; "):
            if not (names := [wanted] if wanted in sections else fnmatch.filter(sections, wanted)):
                raise RecordError(f"{record_name} has no table of {wanted}")
            chosen += [sections[name] for name in names]
        if region[3] != "<!-- end -->":
            raise RecordError(f"{region[1]} has no <!-- end -->")
        return f"{region[1]}\n\n{tabulate(chosen) if listed == region[2] else summarise(chosen)}\n\n{region[3]}"

    pattern = rf"^(<!-- {re.escape(record_name)}: ([^\n]*?) -->).*?(^<!--.*?-->|\Z)"  # no label starts a line
    page, count = re.subn(pattern, filled, page, flags=re.DOTALL | re.MULTILINE)
    if not count:
        raise RecordError(f"the page has no marker of the form <!-- {record_name}: operator, dtype -->")
    return page
