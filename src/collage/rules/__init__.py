"""Rules: the way a backend says which regions it offers. Small, and made to be composed."""

from collage.graph.work import Kind
from collage.rules.checks import needs_multiply_accumulate
from collage.rules.combine import (
    by_kinds,
    combine,
    cones,
    fuse,
    maximal,
    neighbours,
    stretches,
    tuples,
)
from collage.rules.pattern import anything, constant, either, op, optional
from collage.rules.rule import (
    Offer,
    Rule,
    composite,
    host,
    only_valid,
    op_by_kind,
    op_predicate,
    pattern,
    union,
)

__all__ = [
    "Kind",
    "Offer",
    "Rule",
    "anything",
    "by_kinds",
    "combine",
    "composite",
    "cones",
    "constant",
    "either",
    "fuse",
    "host",
    "maximal",
    "needs_multiply_accumulate",
    "neighbours",
    "only_valid",
    "op",
    "op_by_kind",
    "op_predicate",
    "optional",
    "pattern",
    "stretches",
    "tuples",
    "union",
]
