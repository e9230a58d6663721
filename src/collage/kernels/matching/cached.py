"""Finds a decoder's attention in plain nodes, with its rotary embedding and its cache.

    keys = Concat(past, rotary(heads(x)))    queries = rotary(heads(x))
    softmax(queries @ transposed(repeated(keys)) + Slice(mask, to the keys' length)) @ values

It is read backwards from the second product. Each step takes the nodes that it knows, if nothing
else reads them, and otherwise ends there.
"""

from collections.abc import Container
from dataclasses import dataclass, replace
from math import inf

import numpy as np

from collage.graph.graph import Graph, Node, Value
from collage.graph.region import Region
from collage.kernels.codegen.attention import Factor
from collage.kernels.codegen.cache.heads import CachedHeads, Layout, Rotary
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.strided import Move
from collage.kernels.family import Operand, Unsupported, need, shape_of
from collage.kernels.matching.epilogue import epilogue_of
from collage.kernels.matching.strided import dense_axis, move_of
from collage.kernels.matching.translate import Translation, is_elementwise, scalar, softmax_axis
from collage.kernels.matching.view import permutation
from collage.plan.plan import Shape

_MOST_SCORING_NODES = 5
_NOT_ATTENTION = "it is not a decoder's attention"


@dataclass(frozen=True)
class Match:
    region: Region
    heads: CachedHeads
    inputs: dict[str, Operand]
    outputs: dict[str, Value]


def attention_at(graph: Graph, softmax: Node, allowed: Container[int]) -> Match:
    """With its cache, unless something in front of it needs the longer cache first."""
    try:
        return _Reader(graph, allowed).match(softmax, takes_cache=True)
    except Unsupported:
        return _Reader(graph, allowed).match(softmax, takes_cache=False)


def _shape(value: Value | None) -> Shape:
    """In the first sample. Tensors may be largest in different ones, a prompt or a late step."""
    return value.observed[0] if value and shape_of(value) else ()


def _numbers(value: Value | None) -> object:
    return value.array().tolist() if value and value.is_constant else None


def _is_last_axis(numbers: object) -> bool:
    return numbers in (3, -1, [3], [-1])


class _Reader:
    def __init__(self, graph: Graph, allowed: Container[int]) -> None:
        self.graph, self.allowed = graph, allowed
        self.taken: set[int] = set()
        self.inputs: dict[str, Operand] = {}
        self.scale = 1.0

    def maker(self, value: Value | None, *ops: str, readers: int = 1) -> Node | None:
        """The node that makes a value, if it is one of these ops and has no further readers."""
        node = self.graph.producers.get(value.name) if value else None
        if not (value and node and node.index in self.allowed and (not ops or node.op in ops)):
            return None
        is_inner = len(set(self.graph.readers[value.name])) <= readers
        return (
            node
            if not readers or (is_inner and value.name not in self.graph.output_names)
            else None
        )

    def reader(self, value: Value, op: str) -> Node | None:
        nodes = (self.graph.nodes[index] for index in self.graph.readers[value.name])
        return next((node for node in nodes if node.op == op and node.index in self.allowed), None)

    def take(self, *nodes: Node) -> None:
        self.taken.update(node.index for node in nodes)

    def match(self, softmax: Node, *, takes_cache: bool) -> Match:
        shape = _shape(softmax.reads[0])
        need(len(shape) == 4 and _is_last_axis(softmax_axis(softmax)), _NOT_ATTENTION)
        need(softmax.outputs[0].dtype == np.float32, "it is not float32")
        weighing, zeroes_nan = self._weighing(softmax)
        between = self._way_from_product(softmax.reads[0], _MOST_SCORING_NODES)
        need(between, _NOT_ATTENTION)
        scores, *between = between
        self.take(softmax, weighing, scores, *between)
        output, order = weighing.outputs[0], self.reader(weighing.outputs[0], "Transpose")
        layout: Layout = "by_head"
        if order and permutation(order) == (0, 2, 1, 3) and self.maker(output):
            self.take(order)
            output, layout = self._merged(order.outputs[0])

        queries, turned = self._unscaled(scores.reads[0]), self._unscaled(scores.reads[1])
        flip = self.maker(turned, "Transpose")
        if flip is None or permutation(flip) != (0, 1, 3, 2):
            raise Unsupported("its keys are not stored as a cache has them")
        self.take(flip)
        repeated = self._unscaled(flip.reads[0])
        keys, values = map(self._unrepeated, (repeated, weighing.reads[1]))
        outputs, lengths = {"output": output}, (repeated, keys)
        if takes_cache:
            outputs |= {"present_keys": keys, "present_values": values}
            keys, values = self._appended("keys", keys), self._appended("values", values)
            need(_shape(keys)[2] == shape[2], "its new keys are not those of its queries")
        queries, keys, rotary = (
            self._unturned(queries, keys) if takes_cache else (queries, keys, None)
        )

        (batch, count, _, key_size), (_, groups, _, value_size) = map(_shape, (queries, values))
        need(shape[:2] == (batch, count) and groups, "its queries are shared")
        need(_shape(keys)[:2] == (batch, groups) == _shape(values)[:2], _NOT_ATTENTION)
        scoring, visible = self._scoring(scores.outputs[0], between, lengths)
        heads = CachedHeads(
            queries=self._factor("queries", queries),
            keys=self._factor("keys", keys),
            values=self._factor("values", values),
            count=count,
            groups=groups,
            key_size=key_size,
            value_size=value_size,
            cache="appended" if takes_cache else "none",
            rotary=rotary,
            scale=self.scale,
            scoring=scoring,
            visible=visible,
            zeroes_nan=zeroes_nan,
            output=layout,
        )
        region = Region.of(self.graph, self.taken)
        need(set(region.outputs) <= {*outputs.values()}, "a value inside it is read elsewhere")
        need(region.is_convex, "its inputs wait for its cache")
        return Match(region, heads, self.inputs, outputs)

    def _weighing(self, softmax: Node) -> tuple[Node, bool]:
        """The second product, and whether weights that are NaN are zeroed in front of it."""
        weights = softmax.outputs[0]
        test, choice = self.reader(weights, "IsNaN"), self.reader(weights, "Where")
        if test and choice:
            is_guard = choice.inputs[::2] == (test.outputs[0], weights)
            need(is_guard and scalar(choice.input(1)) == 0, _NOT_ATTENTION)
            self.take(test, choice)
            weights = choice.outputs[0]
        product = self.reader(weights, "MatMul")
        if product is None or product.reads[0] is not weights or len(_shape(product.input(1))) != 4:
            raise Unsupported(_NOT_ATTENTION)
        return product, weights is not softmax.outputs[0]

    def _way_from_product(self, value: Value, steps: int) -> list[Node]:
        """The first product, and the element-wise nodes from there to a value."""
        if product := self.maker(value, "MatMul"):
            return [product]
        if steps and (node := self.maker(value)) and is_elementwise(node):
            for earlier in node.reads:
                if way := self._way_from_product(earlier, steps - 1):
                    return [*way, node]
        return []

    def _unscaled(self, value: Value) -> Value:
        need(len(_shape(value)) == 4, _NOT_ATTENTION)
        node = self.maker(value, "Mul")
        for scaled, number in (node.reads, node.reads[::-1]) if node and node.reads[1:] else ():
            if (
                node
                and (factor := scalar(number)) is not None
                and scaled.observed == value.observed
            ):
                self.take(node)
                self.scale *= factor
                return self._unscaled(scaled)
        return value

    def _unrepeated(self, value: Value) -> Value:
        node = self.maker(value, "Gather", readers=2)  # The other may be a Shape.
        if node is None or node.attributes.get("axis") != 1:
            return value
        count, groups = _shape(value)[1], _shape(node.reads[0])[1]
        if count % groups or _numbers(node.input(1)) != [i * groups // count for i in range(count)]:
            return value
        self.take(node)
        return node.reads[0]

    def _appended(self, side: str, present: Value) -> Value:
        node = self.maker(present, "Concat", readers=0)
        if node is None or node.attributes["axis"] not in (2, -2) or len(node.reads) != 2:
            raise Unsupported("it has no cache")
        self.take(node)
        self.inputs[f"past_{side}"] = node.reads[0]
        return node.reads[1]

    def _unturned(self, queries: Value, keys: Value) -> tuple[Value, Value, Rotary | None]:
        of_queries, of_keys = self._rotation(queries), self._rotation(keys)
        if not (of_queries and of_keys and of_queries[1] == of_keys[1]):
            return queries, keys, None
        self.take(*of_queries[2], *of_keys[2])
        self.inputs |= dict(zip(("cos", "sin"), of_keys[1], strict=True))
        return of_queries[0], of_keys[0], Rotary(_shape(keys)[3] // 2, is_tabled=False)

    def _rotation(self, value: Value) -> tuple[Value, tuple[Value, Value], list[Node]] | None:
        """Of x * cos + Concat(-x[half:], x[:half]) * sin: x, the two angles, and the nodes."""
        total, (batch, _, rows, size) = self.maker(value, "Add"), _shape(value)
        terms = [self.maker(term, "Mul") for term in total.reads] if total else []
        if total is None or len(terms) != 2 or not (terms[0] and terms[1]):
            return None
        (x, cos), (swapped, sin) = ((term.reads[0], term.reads[-1]) for term in terms if term)
        joint = self.maker(swapped, "Concat")
        if not (joint and _is_last_axis(joint.attributes["axis"]) and len(joint.reads) == 2):
            return None
        negation = self.maker(joint.reads[0], "Neg")
        upper = self.maker(negation.reads[0] if negation else None, "Slice")
        lower = self.maker(joint.reads[1], "Slice")
        if not (negation and upper and lower and size % 2 == 0):
            return None
        halves = range(size // 2, size), range(size // 2)
        if (_part_of(upper, x, size), _part_of(lower, x, size)) != halves:
            return None
        if _shape(cos) != _shape(sin) or _shape(cos) not in [
            (n, 1, rows, size) for n in (1, batch)
        ]:
            return None
        return x, (cos, sin), [total, terms[0], terms[1], joint, negation, upper, lower]

    def _factor(self, name: str, value: Value) -> Factor:
        """It is cut out of a projection by as many of these moves as nothing else needs."""
        moves: list[Move] = []
        for ops in (("Transpose",), ("Reshape",), ("Split", "Slice")):
            node = self.maker(value, *ops, readers=0)
            if node is None or not self._is_inner(node):
                break
            try:
                move = move_of(node, value, f"{name}_shape")
            except Unsupported:
                break
            if dense_axis(len(_shape(node.reads[0])), (move, *moves)) != 3:
                break
            self.take(node)
            self.inputs |= {f"{name}_shape": node.reads[1]} if node.op == "Reshape" else {}
            moves, value = [move, *moves], node.reads[0]
        self.inputs[name] = value
        return Factor(name, len(_shape(value)), tuple(moves))

    def _is_inner(self, node: Node) -> bool:
        """A Split's other parts are yet to be reached, so it counts if it serves just three."""
        if self.graph.output_names.intersection(value.name for value in node.outputs):
            return False
        readers = self.graph.successors[node.index]
        is_projection = node.op == "Split" and len(readers) == len(node.outputs) == 3
        return is_projection or self.taken.issuperset(readers)

    def _scoring(
        self, scores: Value, between: list[Node], keys: Container[Value]
    ) -> tuple[Epilogue, str]:
        """With the nodes that make this layer's mask. Also names the flags that hide keys."""
        translation, flags, whole = Translation(scores), None, None
        result = between[-1].outputs[0] if between else scores
        for mask in between[-1].reads if between and between[-1].op == "Add" else ():
            choice = self.maker(mask, "Where")
            if choice and None not in (numbers := list(map(scalar, choice.inputs[1:]))):
                self.take(choice)
                between, mask = [choice, *between], choice.reads[0]
                flags = mask if numbers[1] == -inf and len(between) == 2 else None
            if whole := self._uncut(mask, keys):
                translation.redefine(mask, translation.operand(whole, mask.observed))
                flags = flags and whole
                break
        scoring, operands = epilogue_of(translation, between, scores, result), translation.operands
        self.inputs |= operands
        accesses = [replace(a, may_be_longer=operands[a.name] is whole) for a in scoring.operands]
        visible = (a.name for a in accesses if a.varies and operands[a.name] is flags)
        return replace(scoring, operands=tuple(accesses)), next(visible, "")

    def _uncut(self, mask: Value, keys: Container[Value]) -> Value | None:
        """The mask of which this is the part up to the keys' length."""
        cut = self.maker(mask, "Slice")
        if (
            cut is None
            or _numbers(cut.input(1)) != [0]
            or _numbers(cut.input(4)) not in (None, [1])
        ):
            return None
        length = self._size(cut.input(2), 2)
        if not length or length[0].reads[0] not in keys:
            return None
        is_steady = all(value is None or value.is_constant for value in cut.inputs[3:])
        if not (is_steady and _is_last_axis(_numbers(cut.input(3))) and len(_shape(mask)) == 4):
            return None
        self.take(cut, *length)
        return cut.reads[0]

    def _size(self, value: Value | None, axis: int, readers: int = 1) -> list[Node]:
        """The Shape and the two nodes that list one size of a tensor, if those make this value."""
        listing = self.maker(value, "Unsqueeze")
        pick = self.maker(listing.reads[0] if listing else None, "Gather")
        shape = self.maker(pick.reads[0] if pick else None, "Shape", readers=readers)
        if not (listing and pick and shape) or shape.attributes:
            return []
        return [shape, pick, listing] if _numbers(pick.input(1)) == axis else []

    def _merged(self, heads: Value) -> tuple[Value, Layout]:
        """Behind the Reshape that joins the heads, whose sizes may be another tensor's."""
        node, (batch, queries, count, size) = self.reader(heads, "Reshape"), _shape(heads)
        if not (node and node.reads[1:] and self.maker(heads)):
            return heads, "by_query"
        if _shape(node.outputs[0]) != (batch, queries, count * size):
            return heads, "by_query"
        joint = self.maker(node.reads[1], "Concat")
        if joint and len(joint.reads) == 3 and _numbers(joint.reads[2]) in ([-1], [count * size]):
            first, second = (self._size(joint.reads[axis], axis, readers=2) for axis in (0, 1))
            if first and second and first[0] is second[0] and len(_shape(first[0].reads[0])) == 3:
                self.take(node, joint, *first, *second)
                self.inputs["like"] = first[0].reads[0]
                return node.outputs[0], "merged"
        if node.attributes.get("allowzero"):
            return heads, "by_query"
        self.take(node)
        self.inputs["output_shape"] = node.reads[1]
        return node.outputs[0], "merged"


def _part_of(cut: Node, x: Value, size: int) -> range | None:
    """What a Slice takes of the last axis of x."""
    starts, ends, axes, steps = (_numbers(cut.input(i)) for i in range(1, 5))
    is_plain = cut.reads[0] is x and _is_last_axis(axes) and (steps == [1] or not cut.input(4))
    if not (is_plain and isinstance(starts, list) and isinstance(ends, list)):
        return None
    return range(size)[starts[0] : ends[0]]
