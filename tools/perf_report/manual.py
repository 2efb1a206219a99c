"""Keeps the tables in a page of the manual true to a committed record."""

import re

from .comparison import Comparison
from .markdown import tabulate
from .records import RecordError


def refill(page: str, record_name: str, comparison: Comparison) -> str:
    """Rewrites what lies between each `<!-- RECORD_NAME: operator, dtype -->` and the next `<!-- end -->`."""
    sections = {f"{section.table.operator}, {section.table.dtype}": section for section in comparison.sections}

    def filled(region: re.Match[str]) -> str:
        if region[2] not in sections:
            raise RecordError(f"{record_name} has no table of {region[2]}")
        if region[3] != "<!-- end -->":
            raise RecordError(f"{region[1]} has no <!-- end -->")
        return f"{region[1]}\n\n{tabulate(sections[region[2]])}\n\n{region[3]}"

    pattern = rf"(<!-- {re.escape(record_name)}: ([^\n]*?) -->).*?(<!--.*?-->|\Z)"
    page, count = re.subn(pattern, filled, page, flags=re.DOTALL)
    if not count:
        raise RecordError(f"the page has no marker of the form <!-- {record_name}: operator, dtype -->")
    return page
