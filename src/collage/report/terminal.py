"""Tables and sentences for the terminal. Names from the model are printed as text."""

import os
import re
import textwrap
from collections import Counter
from collections.abc import Container, Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from collage.confirm.comparison import Comparison
from collage.plan.plan import Plan
from collage.plan.shares import backend_shares
from collage.report.sections import Section, frontier_table, race_table, stand_ins
from collage.report.summary import Summary, of_scores
from collage.report.text import duration, percent, printable

_SHOWN_REFUSALS = 3
_SHOWN_ROWS = 15
_LABEL = 9  # columns
_UNBOUNDED = 100_000  # columns
_PADDING = re.compile(r" +(?=(\x1b\[0m)?$)")


def _console(size: int | None = None) -> Console:
    """Plain where it is piped or NO_COLOR is set."""
    is_plain = os.environ.get("NO_COLOR")
    # On a dumb terminal, rich heeds a width only together with a height.
    return Console(width=size, height=size, color_system=None if is_plain else "auto")


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: Container[int] = ()
) -> None:
    """No cell is broken, so names can be copied. In a narrow terminal the last goes below."""
    cells = [list(map(printable, row)) for row in rows]
    lines, console = _lines(headings, cells, numbers), _console()
    is_wide = any(Text.from_ansi(line).cell_len > console.width for line in lines)
    if console.is_terminal and is_wide:
        heading, *lines = _lines(headings[:-1], [row[:-1] for row in cells], numbers)
        lines = [
            heading,
            *(f"{line}\n     {r[-1]}".rstrip() for line, r in zip(lines, cells, strict=True)),
        ]
    print(*lines, sep="\n")


def _lines(
    headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: Container[int]
) -> list[str]:
    table = Table(box=None, pad_edge=False)
    for column, heading in enumerate(headings):
        table.add_column(heading, justify="right" if column in numbers else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    console = _console(_UNBOUNDED)
    with console.capture() as capture:
        console.print(table)
    return [_PADDING.sub("", line) for line in capture.get().splitlines()]


def print_sections(sections: Iterable[Section]) -> None:
    for position, section in enumerate(sections):
        if position:
            print()
        _console().print(Text(printable(section.title), "bold cyan"))
        if section.rows:
            print_table(section.headings, section.rows[:_SHOWN_ROWS], section.numbers)
        if (more := len(section.rows) - _SHOWN_ROWS) > 0:
            print(f"... and {more:,} more, which --html and --json list.")
        for sentence in section.sentences:
            print(printable(sentence))


def print_summary(summary: Summary, notes: Iterable[str] = ()) -> None:
    """Lines are broken only in a terminal, so that a pipe gets whole sentences."""
    console = _console()
    width = max(console.width - _LABEL, 20) if console.is_terminal else _UNBOUNDED
    labelled = [*summary.labelled(), *(("Note", note) for note in notes)]
    for label, words in labelled:
        lines = textwrap.wrap(
            printable(words), width, break_long_words=False, break_on_hyphens=False
        )
        console.print(Text(f"{label}:".ljust(_LABEL), "bold cyan"), end="")
        print(*lines, sep="\n" + " " * _LABEL)
    print()


def print_comparison(comparison: Comparison, notes: Sequence[str] = ()) -> None:
    section = race_table(comparison, notes)
    print_table(section.headings, section.rows, section.numbers)
    print("", *map(printable, section.sentences), sep="\n")


def print_frontier(plan: Plan) -> None:
    if (section := frontier_table(plan.accuracy, plan.search.estimator)).rows:
        print()
        print_sections([section])
        print()


def print_shares(plan: Plan) -> None:
    if shares := backend_shares(plan):
        print("Share of time:", ", ".join(f"{name} {percent(s)}" for name, s in shares.items()))
    for sentence in stand_ins([region.cost for region in plan.regions]):
        print(sentence)


def print_search(plan: Plan) -> None:
    search = plan.search
    print(
        f"Candidates: {search.offered} offered, {search.kept} kept, {search.distinct} distinct, "
        f"{search.measured} {'measured' if search.estimator == 'measure' else 'estimated'}"
    )
    if not search.exact:
        print("The graph is too wide for an exact search: this is the best cover of a beam.")


def print_plan(plan: Plan) -> None:
    regions = Counter(region.backend for region in plan.regions)
    nodes = Counter(region.backend for region in plan.regions for _ in region.nodes)
    rows = ([name, str(count), str(nodes[name])] for name, count in regions.items())
    print_table(["backend", "regions", "nodes"], rows, range(1, 3))
    print()
    print_search(plan)
    if plan.estimated_cost is not None:
        is_mock = plan.search.estimator == "mock"
        cost = f"{plan.estimated_cost:g}" if is_mock else duration(plan.estimated_cost)
        print(f"Estimated cost ({plan.search.estimator}): {cost}")
    for sentence in filter(
        None, [of_scores(plan.accuracy).replace("They", "Its answers"), *plan.notes]
    ):
        print(printable(sentence))
    print_frontier(plan)
    for refusal in plan.refused[:_SHOWN_REFUSALS]:
        where = f"{refusal.backend}: the region of {refusal.nodes[0]!r}"
        print(printable(f"Refused on {where}: {refusal.reason}"))
    if len(plan.refused) > _SHOWN_REFUSALS:
        print(f"`collage explain` has {len(plan.refused) - _SHOWN_REFUSALS} more refused regions.")
