"""The results page, as sections for each kind of CPU."""

import re
from collections.abc import Iterable, Sequence

from collage.plan.machine import ISAS


def with_section(page: str, title: str, text: str) -> str:
    """The other sections stay as they are. Those whose title starts with no CPU's come last."""
    head, *rest = re.split(r"^## (.*)$", page, flags=re.MULTILINE)
    sections = dict(zip(rest[::2], rest[1::2], strict=True)) | {title: text}
    of_cpus = sorted(name for name in sections if name.split()[0] in ISAS)
    names = of_cpus + [name for name in sections if name not in of_cpus]
    parts = (f"## {name}\n\n{sections[name].strip()}" for name in names)
    return "\n\n".join([head.strip(), *parts]) + "\n"


def table(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rule, *lines))
