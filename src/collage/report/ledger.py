"""A plan node by node: where each one runs, what it costs there, and why not elsewhere."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from collage.confirm.comparison import Comparison
from collage.errors import InputError, suggestion
from collage.plan.plan import Plan, placement_digest
from collage.plan.shares import assumed_costs, region_shares
from collage.plan.survey import Alternative, SurveyedNode
from collage.plan.target import HOST
from collage.report.text import amount, counted

_LEAST = 1e-15  # A smaller cost is no divisor.
_CHEAPER, _LOST = "cheaper", "lost the race"
_TIE = 1e-4  # A survey's costs are rounded.


@dataclass(frozen=True)
class Answer:
    """Why some nodes are not on a backend. `margin` is 0.25 where it costs a quarter more."""

    backend: str
    verdict: str
    reason: str
    margin: float | None = None
    nodes: int | None = None  # how many the margin is about


def total(costs: Iterable[float | None]) -> float | None:
    listed = list(costs)
    return None if None in listed else sum(cost or 0.0 for cost in listed)


def ratio(cost: float | None, against: float | None) -> float | None:
    return None if cost is None or against is None or against < _LEAST else cost / against


class Ledger:
    """Takes any plan that can be read: one without a survey, or with gaps, overlaps and typos."""

    def __init__(self, plan: Plan) -> None:
        self.plan, survey = plan, plan.survey
        self.regions = [region for region in plan.regions if region.nodes]
        surveyed = {node.name for node in survey.nodes}
        named = dict.fromkeys(name for region in self.regions for name in region.nodes)
        self.nodes = [*survey.nodes, *(SurveyedNode(n) for n in named if n not in surveyed)]
        self.positions = {node.name: index for index, node in enumerate(self.nodes)}
        self.members = [sorted({self.positions[name] for name in r.nodes}) for r in self.regions]
        self.owners = {i: number for number, members in enumerate(self.members) for i in members}
        listed = [spec.name for spec in plan.target.backends]
        self.backends = list(dict.fromkeys([*listed, HOST, *(r.backend for r in self.regions)]))
        self.is_edited = survey.placement not in ("", placement_digest(plan.regions))
        self.race = None if self.is_edited or not plan.race else _race(plan)
        filled = replace(plan, regions=tuple(self.regions))
        self.assumed_costs, self.shares = assumed_costs(filled), region_shares(filled)
        self.costs = self.by_node([region.cost for region in self.regions])
        self._alternatives: dict[tuple[str, int], list[Alternative]] = defaultdict(list)
        for alternative in survey.alternatives:
            for index in alternative.indices:
                self._alternatives[alternative.backend, index].append(alternative)
        self._is_first_choice = self._follows_search()
        self._priced = {a: self._judged(a) for a in survey.alternatives if a.cost is not None}
        self._host_answers = [self._host_answer(members) for members in self.members]
        # A node's smallest refused region comes last, as its reason is the most the node's own.
        self._refusals = {
            (refusal.backend, name): refusal
            for refusal in sorted(plan.refused, key=lambda refusal: -len(refusal.nodes))
            for name in refusal.nodes
        }

    def by_node(self, of_regions: Iterable[float | None]) -> list[float | None]:
        """A region's figure is shared among its nodes as their time on the host is."""
        figures: list[float | None] = [None] * len(self.nodes)
        for figure, members in zip(of_regions, self.members, strict=True):
            on_host = self.on_host(members)
            for index in members if figure is not None else ():
                share = ratio(self.nodes[index].host_cost, on_host)
                figures[index] = (figure or 0) * (1 / len(members) if share is None else share)
        return figures

    def _follows_search(self) -> bool:
        """Whether this is the search's cheapest cover, and not one that the race preferred."""
        chosen = (a for a in self.plan.survey.alternatives if a.chosen)
        backends = {index: a.backend for a in chosen for index in a.indices}
        priced = (index for index, cost in enumerate(self.costs) if cost is not None)
        return all(backends.get(index, HOST) == self.backend_of(index) for index in priced)

    def on_host(self, indices: Iterable[int]) -> float | None:
        return total(self.nodes[index].host_cost for index in indices)

    def backend_of(self, index: int) -> str | None:
        return self.regions[self.owners[index]].backend if index in self.owners else None

    def amount(self, cost: float | None) -> str:
        return amount(cost, self.plan.search.estimator)

    def find(self, name: str) -> int:
        """A node by its first output's name, else by its own."""
        known = {node.own_name: i for i, node in enumerate(self.nodes)} | self.positions
        if name in known:
            return known[name]
        alike = (n.name for n in self.nodes if name.casefold() in f"{n.op} {n.name}".casefold())
        hint = suggestion(name, known, next(alike, None)) if known else "It has none."
        raise InputError(f"The plan has no node {name!r}. {hint}")

    def why_not(self, backend: str, index: int) -> Answer:
        """For one node."""
        if backend == self.backend_of(index):
            return Answer(backend, "chosen", "it runs here")
        alternatives = self._alternatives.get((backend, index), [])
        refusal = self._refusals.get((backend, self.nodes[index].name))
        if priced := [self._priced[a] for a in alternatives if a in self._priced]:
            return min(priced, key=_closeness)
        if alternatives:
            return Answer(backend, alternatives[0].verdict, alternatives[0].reason)
        if refusal:
            size = len(refusal.nodes)
            scope = f"as part of a region of {size:,} nodes: " * (size > 1)
            return Answer(backend, "refused", scope + refusal.reason)
        if index >= len(self.plan.survey.nodes) or backend not in self.plan.survey.kinds:
            return Answer(backend, "unknown", "the plan does not record it")
        if backend != HOST:
            return _no_offer(backend)
        owner = self.owners.get(index)
        return self._host_answer([index]) if owner is None else self._host_answers[owner]

    def rivals(self, number: int) -> list[Answer]:
        """For a region: an answer for each other backend, the closest first."""
        members = self.members[number]
        others = (name for name in self.backends if name != self.regions[number].backend)
        answers = (self._rival(name, members) for name in others)
        return sorted(answers, key=lambda answer: _closeness(answer, len(members)))

    def chief_ops(self, indices: Iterable[int]) -> list[str]:
        """Their ops, those that take the most time on the host first."""
        costs: dict[str, float] = defaultdict(float)
        for node in (self.nodes[index] for index in indices if self.nodes[index].op):
            costs[node.op] += node.host_cost or 0
        return sorted(costs, key=lambda op: -costs[op])

    def heaviest(self, indices: Iterable[int]) -> int:
        return max(indices, key=lambda index: self.nodes[index].host_cost or 0)

    def _rival(self, backend: str, members: Collection[int]) -> Answer:
        """What the backend offers inside the region, with the rest on the host; else around it."""
        near = dict.fromkeys(self._around(backend, members))
        priced, within = [a for a in near if a in self._priced], set(members)
        gains = {
            alternative: on_host - (alternative.cost or 0)
            for alternative in priced
            if alternative.indices <= within
            and (on_host := self.on_host(alternative.indices)) is not None
        }
        taken: list[Alternative] = []
        rest = set(members)
        for alternative in sorted(gains, key=lambda a: -gains[a]):
            if alternative.indices <= rest and (gains[alternative] > 0 or not taken):
                taken.append(alternative)
                rest -= alternative.indices
        if taken:
            cost = total([*(a.cost for a in taken), self.on_host(rest)])
            part = _part(len(members) - len(rest)) if rest else ""
            was_chosen = any(alternative.chosen for alternative in taken)
            return self._compared(backend, members, cost, was_chosen, part)
        if not priced:
            return self._unpriced_rival(backend, members)
        best = min(priced, key=lambda alternative: _closeness(self._priced[alternative]))
        answer, shared = self._priced[best], len(best.indices & within)
        scope = f"; it takes {shared:,} of this region's {len(members):,} nodes"
        return replace(answer, reason=answer.reason + scope * (shared < len(members)))

    def _unpriced_rival(self, backend: str, members: Collection[int]) -> Answer:
        """The nodes' answer if they all have the same, else how many have each verdict."""
        answers = {index: self.why_not(backend, index) for index in members}
        if len(set(answers.values())) == 1:
            answer = answers[min(members)]
            is_silent = answer == _no_offer(backend)
            return (
                replace(answer, reason=f"{backend} offers none of its nodes")
                if is_silent
                else answer
            )
        groups: dict[str, list[int]] = defaultdict(list)
        for index, answer in answers.items():
            groups[answer.verdict].append(index)

        def clause(verdict: str) -> str:
            example = self.heaviest(groups[verdict])
            return (
                f"{verdict} for {len(groups[verdict]):,} of its {len(members):,} nodes "
                f"({self.nodes[example].name!r}: {answers[example].reason})"
            )

        verdicts = sorted(groups, key=lambda verdict: -(self.on_host(groups[verdict]) or 0))
        verdict = "varies" if len(verdicts) > 1 else verdicts[0]
        return Answer(backend, verdict, "; ".join(map(clause, verdicts)))

    def _host_answer(self, members: Collection[int]) -> Answer:
        if (cost := self.on_host(members)) is not None:
            chosen = (a.chosen for name in self.backends for a in self._around(name, members))
            return self._compared(HOST, members, cost, not any(chosen))
        return Answer(HOST, "not priced", "the host was left only what no other backend took")

    def _around(self, backend: str, members: Iterable[int]) -> Iterable[Alternative]:
        return (a for index in members for a in self._alternatives.get((backend, index), []))

    def _judged(self, priced: Alternative) -> Answer:
        """What looks cheaper than a part of a region is judged with the rest that it leaves."""
        backend, indices = priced.backend, priced.indices
        answer = self._compared(backend, indices, priced.cost, priced.chosen)
        if answer.verdict != _CHEAPER:
            return answer
        touched = {self.owners[index] for index in indices}
        split = (number for number in touched if self.regions[number].backend != HOST)
        rest = {index for number in split for index in self.members[number]} - indices
        cost, part = total([priced.cost, self.on_host(rest)]), _part(len(indices))
        whole = self._compared(backend, indices | rest, cost, False, part)
        return whole if whole.verdict == "slower" else answer

    def _compared(
        self,
        backend: str,
        indices: Collection[int],
        cost: float | None,
        was_chosen: bool,
        part: str = "",
    ) -> Answer:
        planned = total(self.costs[index] for index in indices)
        margin = None if (times := ratio(cost, planned)) is None else times - 1
        figures = (
            f"a region of {counted(len(indices), 'node')} costs {self.amount(cost)} there{part}, "
            f"against {self.amount(planned)} in this plan"
        )
        if len(indices) == len(self.nodes) and not part:
            figures += self._raced_alone(backend)
        if was_chosen and self.is_edited:
            verdict, cause = "edited", "the search chose it; "
        elif was_chosen and self.race and not self._is_first_choice:
            verdict, cause = _LOST, "the search chose it, but the race kept another plan; "
        elif margin is None:
            verdict, cause = "not compared", "this plan has no price to set against it: "
        elif margin > _TIE:
            verdict, cause = "slower", f"by {margin:.1%}: "
        elif margin >= -_TIE:
            verdict, cause, margin = "tied", "", 0.0
        else:
            verdict, cause = _CHEAPER, f"by {-margin:.1%}, but {self._why_unused(backend)}: "
        return Answer(backend, verdict, cause + figures, margin, len(indices))

    def _why_unused(self, backend: str) -> str:
        """Why a plan can lack something that is priced lower."""
        if self.is_edited:
            return "the plan was edited"
        if self.plan.search.strategy == "greedy":
            return "greedy ignores costs"
        if self.race and not self._is_first_choice:
            return "the search's best cover was cheaper still, and the race kept this plan instead"
        if not self.plan.search.exact:
            return "the search was a beam, which can miss the cheapest cover"
        return f"no cover that has it on {backend} and can run is cheaper as a whole"

    def _raced_alone(self, backend: str) -> str:
        """A price for the whole model has a measurement to stand beside it."""
        for entry in self.race.engines if self.race else ():
            if entry.name == backend and entry.problem:
                return f"; in the race it did not count: {entry.problem}"
            if entry.name == backend and entry.speedup:
                return f"; in the race the bundle ran at {entry.speedup.value:.2f}x its speed"
        return ""


def _part(nodes: int) -> str:
    return f" ({nodes:,} of them, with the rest on {HOST})"


def _race(plan: Plan) -> Comparison:
    """A race from an older cache has an interval against the fastest engine only."""
    race = Comparison.from_json(dict(plan.race))
    engines = [
        replace(e, speedup=race.speedup) if e.name == race.rival else e for e in race.engines
    ]
    return replace(race, engines=engines)


def _closeness(answer: Answer, nodes: int | None = None) -> tuple[bool, bool, bool, float]:
    """A margin for just these `nodes` says more than one for a larger region around them."""
    is_priced = answer.margin is not None
    return answer.verdict != _LOST, not is_priced, answer.nodes != nodes, answer.margin or 0.0


def _no_offer(backend: str) -> Answer:
    return Answer(backend, "not offered", f"{backend} offers no region with it")
