"""What `collage explain` has to say, as plain values. These are also its JSON."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from collage.confirm.comparison import Comparison
from collage.plan.accuracy import Accuracy
from collage.plan.plan import Refusal, SearchReport
from collage.plan.shares import backend_shares
from collage.plan.target import HOST
from collage.report.ledger import Answer, Ledger, total

_EDITED = "The regions were edited after the search, so costs may be stale and no race counts."
_NO_SURVEY = (
    "This plan holds no survey of its search, so the graph, runner-ups and cuts are unknown: "
    "run `collage optimize` or `collage partition` again."
)
_BEAM = "The graph is too wide for an exact search: this is the best cover of a beam."


@dataclass(frozen=True)
class BackendShare:
    name: str
    kind: str | None
    regions: int
    nodes: int
    cost: float | None
    assumed_cost: float | None  # with stand-ins for the regions that have no price
    share: float


@dataclass(frozen=True)
class ExplainedRegion:
    number: int  # from 1, in the plan's order
    backend: str
    label: str
    variant: Mapping[str, int | str]
    nodes: tuple[str, ...]
    chief_node: str  # the one that takes the most time on the host
    ops: list[str]
    cost: float | None
    assumed_cost: float | None
    share: float
    host_cost: float | None
    runner_up: Answer | None
    alternatives: list[Answer]
    rung: str
    damage: float | None


@dataclass(frozen=True)
class Cuts:
    engine_regions: int  # none where one engine runs the whole model
    tensors: int  # that cross to or from an engine
    bytes: int
    cost: float  # an estimate: a measured price includes its cuts, but does not set them apart
    kernel_tensors: int  # that cross to or from a kernel, inside the host's session
    copied_tensors: int = 0  # to or from the GPU engine
    copied_bytes: int = 0


@dataclass(frozen=True)
class Totals:
    plan: float | None
    host: float | None


@dataclass(frozen=True)
class Explanation:
    model_sha256: str
    machine: Mapping[str, str | int]
    versions: Mapping[str, str]
    search: SearchReport
    backends: list[BackendShare]
    regions: list[ExplainedRegion]  # the costliest first
    cuts: Cuts | None
    refused: tuple[Refusal, ...]
    predicted: Totals
    measured: Totals | None
    race: Comparison | None
    notes: list[str]
    accuracy: Accuracy | None


@dataclass(frozen=True)
class ExplainedNode:
    name: str
    op: str
    backend: str | None
    region: int | None
    answers: list[Answer]  # one for each backend, its own first


def explain(ledger: Ledger) -> Explanation:
    plan, target = ledger.plan, ledger.plan.target
    regions = [_region(ledger, position) for position in range(len(ledger.regions))]
    race = ledger.race
    alone = {entry.name: entry.seconds for entry in race.engines} if race else {}
    notes = [_EDITED] if ledger.is_edited else list(plan.notes)
    notes += [_NO_SURVEY] * (not plan.survey.kinds) + [_BEAM] * (not plan.search.exact)
    return Explanation(
        plan.model_sha256,
        {"cpu": target.cpu, "isa": target.isa, "threads": target.threads},
        plan.survey.versions,
        plan.search,
        _backends(ledger, regions),
        sorted(regions, key=lambda region: (-region.share, -len(region.nodes))),
        _cuts(ledger) if plan.survey.kinds else None,
        plan.refused,
        Totals(
            None if ledger.is_edited else plan.estimated_cost,
            ledger.on_host(range(len(ledger.nodes))),
        ),
        Totals(race.bundle.seconds, alone.get(HOST)) if race else None,
        race,
        notes,
        None if ledger.is_edited else plan.accuracy,
    )


def explain_node(ledger: Ledger, index: int) -> ExplainedNode:
    node, backend, owner = ledger.nodes[index], ledger.backend_of(index), ledger.owners.get(index)
    names = sorted(ledger.backends, key=lambda name: name != backend)
    answers = [ledger.why_not(name, index) for name in names]
    return ExplainedNode(node.name, node.op, backend, None if owner is None else owner + 1, answers)


def _region(ledger: Ledger, position: int) -> ExplainedRegion:
    region, members = ledger.regions[position], ledger.members[position]
    alternatives = ledger.rivals(position)
    return ExplainedRegion(
        position + 1,
        region.backend,
        region.label,
        region.variant,
        region.nodes,
        ledger.nodes[ledger.heaviest(members)].name,
        ledger.chief_ops(members),
        region.cost,
        ledger.assumed_costs[position] if ledger.assumed_costs else None,
        ledger.shares[position],
        ledger.on_host(members),
        next((answer for answer in alternatives if answer.margin is not None), None),
        alternatives,
        region.rung,
        region.damage,
    )


def _backends(ledger: Ledger, regions: list[ExplainedRegion]) -> list[BackendShare]:
    shares = backend_shares(ledger.plan)

    def share(name: str) -> BackendShare:
        own = [region for region in regions if region.backend == name]
        cost, assumed = total(r.cost for r in own), total(r.assumed_cost for r in own)
        kind, nodes = ledger.plan.survey.kinds.get(name), sum(len(r.nodes) for r in own)
        return BackendShare(name, kind, len(own), nodes, cost, assumed, shares.get(name, 0.0))

    return sorted(map(share, ledger.backends), key=lambda b: (-b.share, -b.nodes))


def _cuts(ledger: Ledger) -> Cuts:
    plan = ledger.plan
    engines = {
        position
        for position, region in enumerate(ledger.regions)
        if plan.survey.kinds.get(region.backend) not in ("host", "kernel", "gpu")
    }
    touched: dict[int, set[int | None]] = defaultdict(set)  # the regions that share each output
    for index, node in enumerate(ledger.nodes):
        for read in node.reads:
            touched[read] |= {ledger.owners.get(index), ledger.owners.get(read)}
    gpu = {i for i, own in enumerate(ledger.regions) if plan.survey.kinds.get(own.backend) == "gpu"}
    crossing = [index for index, owners in touched.items() if len(owners) > 1 and owners - gpu]
    copied = [ledger.nodes[index].bytes for index in crossing if touched[index] & gpu]
    to_engines = [index for index in crossing if touched[index] & engines]
    moved = sum(ledger.nodes[index].bytes for index in to_engines)
    calls = len(engines) if len(ledger.regions) > 1 else 0
    cost = calls * plan.survey.cut_cost + moved / (plan.target.gbytes_per_second * 1e9)
    is_free = plan.search.estimator == "mock"
    inside = sum(touched[index].isdisjoint(engines | gpu) for index in crossing)
    cost = 0.0 if is_free else cost
    return Cuts(calls, len(to_engines), moved, cost, inside, len(copied), sum(copied))
