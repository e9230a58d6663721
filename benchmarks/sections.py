"""The results page, as one section for each kind of CPU."""

import re
from collections.abc import Iterable, Sequence

from collage.plan.machine import ISAS


def with_section(page: str, isa: str, text: str) -> str:
    """The other sections stay as they are. Those that are not a CPU's come last."""
    head, *rest = re.split(r"^## (.*)$", page, flags=re.MULTILINE)
    sections = dict(zip(rest[::2], rest[1::2], strict=True)) | {isa: text}
    names = sorted(sections.keys() & ISAS) + [name for name in sections if name not in ISAS]
    parts = (f"## {name}\n\n{sections[name].strip()}" for name in names)
    return "\n\n".join([head.strip(), *parts]) + "\n"


def table(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rule, *lines))
