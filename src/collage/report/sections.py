"""An explanation as tables and sentences, which the terminal and the page both show."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from collage.confirm.comparison import Comparison, Entry
from collage.plan.accuracy import Accuracy
from collage.plan.plan import Plan, Refusal
from collage.plan.target import HOST
from collage.report import budget, summary
from collage.report.explanation import BackendShare, ExplainedNode, ExplainedRegion, Explanation
from collage.report.ledger import ratio, total
from collage.report.text import amount, counted, duration, first_few, percent, size

_NO_RACE = "No race has measured this plan."
_AGREEMENT = 0.02  # Two ratios that are this close tell the same story.


@dataclass(frozen=True)
class Section:
    title: str
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    numbers: Sequence[int] = ()  # the columns that hold them
    sentences: Sequence[str] = ()


def for_terminal(whole: Explanation) -> list[Section]:
    parts = [*([speed] if whole.race else []), backends, frontier, folded_regions]
    parts += [cuts, refused, prediction]
    shown = [part(whole) for part in parts]
    return [section for section in shown if section.rows or section.sentences]


def first_screen(whole: Explanation, plan: Plan) -> summary.Summary:
    if whole.race:
        return summary.of_race(whole.race, plan)
    return summary.of_prediction(whole.predicted, plan.search.estimator, whole.accuracy)


def backends(whole: Explanation) -> Section:
    rows = [
        [b.name, f"{b.regions:,}", f"{b.nodes:,}", price(b, whole), percent(b.share, 1)]
        for b in whole.backends
        if b.regions
    ]
    idle = ", ".join(backend.name for backend in whole.backends if not backend.regions)
    headings = ["backend", "regions", "nodes", "predicted", "share"]
    sentences = [f"Unused: {idle}."] * bool(idle) + stand_ins([r.cost for r in whole.regions])
    return Section("Backends", headings, rows, (1, 2, 3, 4), sentences)


def frontier(whole: Explanation) -> Section:
    return frontier_table(whole.accuracy, whole.search.estimator)


def frontier_table(accuracy: Accuracy | None, estimator: str) -> Section:
    title = "What other budgets would buy"
    if not (accuracy and accuracy.scores and accuracy.frontier[1:]):
        return Section(title)
    rows = [
        [
            budget.label(accuracy, point),
            amount(point.cost, estimator),
            f"{gain:.2f}x",
            f"{point.lowered:,}",
            "this plan" * point.chosen,
        ]
        for point, gain in zip(accuracy.frontier, budget.gains(accuracy), strict=True)
    ]
    output = f" for {accuracy.scores[0].output!r}" * bool(accuracy.scores[0].output)
    sentence = f"Each row has about the tightest budget{output} that would buy it, as predicted."
    headings = ["budget", "predicted", "over exact", "lowered regions", ""]
    return Section(title, headings, rows, (1, 2, 3), [sentence])


def stand_ins(costs: Sequence[float | None]) -> list[str]:
    """What the shares rest on, if some regions have no price."""
    if None not in costs:
        return []
    return [
        f"The shares are rough: {costs.count(None):,} of {counted(len(costs), 'region')} had no "
        f"price. Their nodes count at their price on {HOST}, or without one as average nodes."
    ]


def regions(whole: Explanation) -> Section:
    is_lowered = any(region.rung for region in whole.regions)

    def row(region: ExplainedRegion) -> list[str]:
        precision = [region.rung or "exact", percent(region.damage, 1) if region.damage else ""]
        rival, more = region.runner_up, len(region.nodes) - 1
        return [
            str(region.number),
            _family(region),
            price(region, whole),
            percent(region.share, 1),
            rival.backend if rival else "-",
            f"{rival.margin:+.1%}" if rival else "",
            *(precision if is_lowered else ()),
            first_few(region.ops) or region.label,
            region.chief_node + (f" +{more:,}" if more else ""),
        ]

    headings = ["#", "backend", "predicted", "share", "runner-up", "margin"]
    headings += [*["rung", "damage"] * is_lowered, "ops", "nodes"]
    sentences = [
        "The margin is how much more the runner-up would cost, for the region or a larger one "
        "around it. `collage explain --node NAME` gives the reasons."
    ]
    if any(r.runner_up and (r.runner_up.margin or 0) < 0 for r in whole.regions):
        sentences.append(
            "Below 0, the runner-up has the lower price, and something other than its price "
            "decided, such as the race."
        )
    sentences += ["A region's damage is its predicted share of the accuracy budget."] * is_lowered
    rows = list(map(row, whole.regions))
    return Section("Regions by time", headings, rows, (0, 2, 3, 5, *[7] * is_lowered), sentences)


def _family(part: ExplainedRegion | Refusal) -> str:
    return f"{part.backend}/{part.label}" if part.label else part.backend


def folded_regions(whole: Explanation) -> Section:
    """A repeated layer takes one row, with the time of all its copies."""
    groups: dict[object, list[ExplainedRegion]] = defaultdict(list)
    for region in whole.regions:
        likeness = region.backend, region.label, tuple(region.ops), len(region.nodes), region.cost
        rival = region.runner_up and (region.runner_up.backend, region.runner_up.verdict)
        groups[
            (likeness, rival, region.rung) if region.ops and region.cost else region.number
        ].append(region)

    def folded(group: list[ExplainedRegion]) -> ExplainedRegion:
        first, count = group[0], len(group)
        margin = sum(r.runner_up.margin or 0 for r in group if r.runner_up) / count
        return replace(
            first,
            cost=total(region.cost for region in group),
            damage=total(region.damage for region in group),
            share=sum(region.share for region in group),
            runner_up=first.runner_up and replace(first.runner_up, margin=margin),
            chief_node=f"{count} like " * (count > 1) + first.chief_node,
        )

    found = sorted(map(folded, groups.values()), key=lambda region: -region.share)
    return regions(replace(whole, regions=found))


def cuts(whole: Explanation) -> Section:
    found, sentences = whole.cuts, []
    if found and found.engine_regions:
        cost = f"by estimate they cost {duration(found.cost)}, which the regions' prices include"
        sentences.append(
            f"The cuts around {counted(found.engine_regions, 'region')} on other engines carry "
            f"{counted(found.tensors, 'tensor')} ({size(found.bytes)}); "
            f"{'under the mock estimator they are free' if not found.cost else cost}."
        )
    elif found and not found.copied_tensors:
        sentences.append("Nothing crosses between engines, so no time goes to that.")
    if found and found.copied_tensors:
        sentences.append(
            f"The GPU copies {counted(found.copied_tensors, 'tensor')} "
            f"({size(found.copied_bytes)}) to or from other regions. The race includes that, and "
            "their prices do not."
        )
    if found and found.kernel_tensors:
        sentences.append(
            f"Kernels share {counted(found.kernel_tensors, 'tensor')} with their neighbours inside "
            "the host's session. A measured kernel's price includes the reorders that it causes."
        )
    return Section("Cuts", sentences=sentences)


def refused(whole: Explanation) -> Section:
    groups: dict[tuple[str, str], list[Refusal]] = defaultdict(list)
    for refusal in whole.refused:
        groups[_family(refusal), refusal.reason].append(refusal)
    rows = [
        [backend, f"{len(group):,}", "".join(group[0].nodes[:1]), reason]
        for (backend, reason), group in groups.items()
    ]
    headings = ["backend", "regions", "such as", "why"]
    return Section("Refused", headings, rows, (1,), [] if rows else ["Nothing was refused."])


def prediction(whole: Explanation) -> Section:
    def row(name: str, predicted: float | None, measured: float | None) -> list[str]:
        times = None if whole.search.estimator == "mock" else ratio(predicted, measured)
        off = "" if times is None else f"{times - 1:+.1%}"
        return [name, _amount(predicted, whole), duration(measured) if measured else "-", off]

    predicted, measured = whole.predicted, whole.measured
    rows = [
        row("this plan", predicted.plan, measured.plan if measured else None),
        row(f"{HOST} alone", predicted.host, measured.host if measured else None),
    ]
    sentences = [f"Predictions come from the estimator {whole.search.estimator!r}."]
    sentences = sentences * bool(whole.search.estimator) + [_NO_RACE] * (not measured)
    headings = ["", "predicted", "measured", "off by"]
    return Section("Predicted against measured", headings, rows, (1, 2, 3), sentences)


def speed(whole: Explanation) -> Section:
    if whole.race is None:
        return Section("The race", sentences=[_NO_RACE])
    return race_table(whole.race, whole.notes)


def contenders(race: Comparison) -> list[Entry]:
    """Under the names that the table of the race gives them."""
    return [
        *(replace(entry, name=f"{entry.name} alone") for entry in race.engines),
        *(replace(entry, name=f"{entry.name}, not kept") for entry in race.mixes),
        replace(race.bundle, speedup=None),
    ]


def race_table(race: Comparison, said: Sequence[str] = ()) -> Section:
    """`said` are the notes beside it, which it does not repeat."""

    def row(entry: Entry) -> list[str]:
        time = "-" if entry.seconds is None else duration(entry.seconds)
        if entry.speedup is None:
            return [entry.name, time, error(entry), "", ""]
        bounds = summary.interval(entry.speedup)
        bounds += ", includes 1" * summary.includes_one(entry.speedup)
        return [entry.name, time, error(entry), f"{entry.speedup.value:.2f}x", bounds]

    sentences = [
        f"Speed-up over {race.rival}: {race.speedup.value:.2f}x (95% interval "
        f"{summary.qualified_interval(race.speedup)}, {race.rounds} rounds). "
        "Each row's speed-up is the bundle's over that row.",
        *_disagreement(race),
        *(f"{e.name} alone does not count: {e.problem}" for e in race.engines if e.problem),
        *(
            f"{mix.name.capitalize()} was dropped: {mix.problem}"
            for mix in race.mixes
            if mix.problem and not any(mix.problem in note for note in said)
        ),
    ]
    noise = f"ONNX Runtime ran at {summary.interval(race.noise)}x its own speed"
    sentences.append(
        f"Warning: the machine was busy ({noise}, and other programs took {race.crowding:.0%} of "
        "its cores)."
        if race.is_busy
        else f"As a check of the noise, {noise}."
    )
    headings = ["", "time", "error", "speed-up", "95% interval"]
    return Section("The race", headings, list(map(row, contenders(race))), (1, 2, 3), sentences)


def _disagreement(race: Comparison) -> list[str]:
    """A ratio of medians is not a median of ratios, and a reader will divide the times."""
    found = [
        f"{times:.2f}x over {entry.name}"
        for entry in contenders(race)
        if entry.speedup
        and (times := ratio(entry.seconds, race.bundle.seconds)) is not None
        and abs(times - entry.speedup.value) > _AGREEMENT * times
    ]
    sentence = (
        f"The times would give {'; '.join(found)}, as the machine's pace changed during the race. "
        "The speed-ups compare round by round, which cancels that."
    )
    return [sentence] * bool(found)


def accuracy(whole: Explanation) -> Section:
    if (race := whole.race) is None:
        return Section("Accuracy", sentences=["No race has checked the whole model."])
    entries = [race.bundle, *(entry for entry in race.engines if entry.name != HOST)]
    origin = {"noise": "three times ONNX Runtime's own noise, as the model amplifies rounding"}.get(
        race.error_rule, "ten times the tolerance"
    )
    sentences = [
        "The error is the largest difference from ONNX Runtime's output, over that output's peak. "
        + (
            "The accuracy budget judges the bundle instead."
            if race.scores
            else f"The bundle's limit is {race.error_limit:.1e}: {origin}."
        )
    ]
    rows = [[entry.name, error(entry)] for entry in entries]
    rows += [[f"{HOST} against itself", f"{race.host_error:.1e}"]] * bool(race.host_error)
    return Section("Accuracy", ["", "error"], rows, (1,), sentences)


def machine(whole: Explanation) -> Section:
    facts = {**whole.machine, **whole.versions, "model SHA-256": whole.model_sha256}
    return Section("Machine and versions", rows=[[key, str(fact)] for key, fact in facts.items()])


def notes(whole: Explanation) -> Section:
    return Section("Notes", sentences=whole.notes)


def node(found: ExplainedNode) -> Section:
    place = f"on {found.backend}, in region {found.region}" if found.region else "in no region"
    rows = [[answer.backend, answer.verdict, answer.reason] for answer in found.answers]
    return Section(
        f"{found.op or 'The node'} {found.name!r} is {place}", ["backend", "verdict", "why"], rows
    )


def error(entry: Entry) -> str:
    return "-" if entry.error is None else f"{entry.error:.1e}" if entry.error else "0"


def _amount(cost: float | None, whole: Explanation) -> str:
    return amount(cost, whole.search.estimator)


def price(part: BackendShare | ExplainedRegion, whole: Explanation) -> str:
    if part.cost is None and part.assumed_cost is not None:
        return f"about {_amount(part.assumed_cost, whole)}"
    return _amount(part.cost, whole)
