"""What a rule is, the base rules, and those that label, gather and filter offers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from collage.graph.graph import Node
from collage.graph.region import Region
from collage.graph.work import Kind, kind_of
from collage.rules.pattern import Pattern

Predicate = Callable[[Node], bool]


@dataclass(frozen=True)
class Offer:
    """A convex region, with the label of the composite that it is, if it is one."""

    region: Region
    label: str = ""


@dataclass(frozen=True)
class Rule:
    # The offers within a scope: the nodes that pins and earlier choices leave to the backend.
    offers: Callable[[Region], Iterable[Offer]]
    # Whether an offer and one that reads from it may become one. Graph backends' rules join;
    # library backends' rules do not.
    joins: Callable[[Offer, Offer], bool] = lambda first, second: False


def op_predicate(supports: Predicate) -> Rule:
    """Each node that passes a test."""

    def offers(scope: Region) -> Iterator[Offer]:
        return (Offer(Region(scope.graph, node.index, 1)) for node in scope.nodes if supports(node))

    return Rule(offers)


def op_by_kind(*kinds: Kind) -> Rule:
    """Each node of one of these kinds."""
    return op_predicate(lambda node: kind_of(node) in kinds)


def host() -> Rule:
    """Each node, whatever it is."""
    return replace(op_predicate(lambda _: True), joins=lambda first, second: True)


def pattern(root: Pattern, check: Callable[[Region], bool] = lambda _: True) -> Rule:
    """Each match of a dataflow pattern that passes a check. Matches may overlap."""

    def offers(scope: Region) -> Iterator[Offer]:
        for node in scope.nodes:
            for match in dict.fromkeys(root(scope.graph, node.outputs[0])):
                region = Region.of(scope.graph, match)
                if match and match <= scope.members and region.is_convex and check(region):
                    yield Offer(region)

    return Rule(offers)


def composite(label: str, rule: Rule) -> Rule:
    """A rule's offers under a label, which tells the backend what each one is."""
    return Rule(
        lambda scope: (Offer(offer.region, label) for offer in rule.offers(scope)),
        lambda first, second: first.label == second.label == label and rule.joins(first, second),
    )


def union(*rules: Rule) -> Rule:
    """The offers of all the rules."""
    return Rule(
        lambda scope: dict.fromkeys(offer for rule in rules for offer in rule.offers(scope)),
        lambda first, second: any(rule.joins(first, second) for rule in rules),
    )


def only_valid(
    rule: Rule, *, max_depth: int | None = None, max_exits: int | None = None, taps: bool = True
) -> Rule:
    """A rule's offers that keep within limits. A tap is an exit that also feeds a node inside."""
    if max_depth is None and max_exits is None and taps:
        return rule

    def is_valid(region: Region) -> bool:
        return (
            (max_exits is None or len(region.exits) <= max_exits)
            and (max_depth is None or region.depth <= max_depth)
            and (taps or not region.has_taps)
        )

    return Rule(
        lambda scope: (offer for offer in rule.offers(scope) if is_valid(offer.region)),
        lambda a, b: rule.joins(a, b) and is_valid(a.region | b.region),
    )
