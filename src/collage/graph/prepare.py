"""The first stage: from a model as the user has it to a typed graph."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from collage.errors import InputError, summary
from collage.files import StrPath, digest
from collage.graph.bodies import body_model
from collage.graph.custom_ops import adopt_custom_ops
from collage.graph.declared import open_stale_sizes, without_declared_sizes
from collage.graph.graph import Graph, Node, Value, names_read, subgraphs
from collage.graph.host import literal_session, replace_all
from collage.graph.load import MAX_NESTING, TOO_DEEP, ModelSource, load_model
from collage.graph.memory import release_memory
from collage.graph.rewrites import rewritten
from collage.graph.rewrites.draft import Draft
from collage.graph.simplify import simplify
from collage.graph.types import Shapes, arguments, inferred_types, observed_shapes, values_of
from collage.graph.weights import WEIGHTS, WeightFile
from collage.runtime import ort
from collage.runtime.manifest import Argument

MAX_NODES = 100_000


@dataclass(frozen=True)
class Model:
    """A model that the host accepts, simplified, with its interface as it was given."""

    proto: onnx.ModelProto
    inputs: list[Argument]
    overridable: list[Argument]
    outputs: list[Argument]
    folder: Path
    sha256: str
    folded: frozenset[str]  # the values that nodes computed from constants alone
    may_rewrite: bool = False
    source: onnx.ModelProto | None = None  # before it was rewritten, if that changed it


def open_model(source: ModelSource, folder: Path, custom_ops: Sequence[StrPath] = ()) -> Model:
    adopt_custom_ops(custom_ops, folder)
    proto, sha256 = load_model(source, WeightFile(folder / WEIGHTS))
    _check_limits(proto)
    return _opened(proto, folder, sha256)


def open_body(graph: Graph, node: Node, attribute: str) -> Model:
    name = digest(graph.sha256, node.name, attribute)
    return _opened(body_model(graph, node, attribute), graph.folder, name)


def _opened(proto: onnx.ModelProto, folder: Path, sha256: str) -> Model:
    try:
        session = literal_session(proto, folder)
    except OSError:
        raise
    except Exception as error:
        advice = "export it again"
        if "opset" in str(error).lower() or "IR version" in str(error):
            advice = "export it with an older opset, or upgrade onnxruntime"
        if "is not a registered function/op" in str(error):
            advice = "pass the library that has its op with --custom-ops"
        reason = summary(error).rpartition(".onnx failed:")[2].strip()
        raise InputError(
            f"ONNX Runtime {ort.VERSION} refuses the model: {advice}. It says: {reason}"
        ) from None
    inputs, outputs = arguments(session.get_inputs()), arguments(session.get_outputs())
    overridable = arguments(session.get_overridable_initializers())
    del session
    proto, folded = simplify(proto, folder, WeightFile(folder / WEIGHTS))
    release_memory()
    return Model(proto, inputs, overridable, outputs, folder, sha256, folded)


def _check_limits(model: onnx.ModelProto) -> None:
    functions = {(function.domain, function.name): function for function in model.functions}
    count = 0
    pending = [(model.graph.node, 0)]
    while pending:
        nodes, nesting = pending.pop()
        count += len(nodes)
        if count > MAX_NODES:
            raise InputError(f"The model has over {MAX_NODES:,} nodes, the limit: split it.")
        if nesting > MAX_NESTING:
            raise InputError(f"The model {TOO_DEEP}.")
        for node in nodes:
            pending += [(graph.node, nesting + 1) for graph in subgraphs(node)]
            if function := functions.get((node.domain, node.op_type)):
                pending.append((function.node, nesting + 1))


def prepare(
    model: Model, samples: Sequence[ort.Feeds], *, threads: int, freeze: bool, rewrite: bool = False
) -> Graph:
    """The graph, with the shapes that the samples give."""
    given = {
        argument.name: tuple(feeds[argument.name].shape for feeds in samples)
        for argument in model.inputs
        if argument.type.startswith("tensor")
    }
    model = _frozen(model, given) if freeze else model
    model, types = _typed(model, _sound_draft(model, samples[0], threads) if rewrite else None)
    bare = without_declared_sizes(model.proto)
    shapes = observed_shapes(bare, _open_shaped(types), samples, model.folder, threads)
    return _graph(model, types, shapes, len(samples))


def prepare_again(model: Model, shapes: Shapes, *, freeze: bool, rewrite: bool = False) -> Graph:
    """The graph that `prepare` gave, from the shapes that a plan has kept. Runs nothing."""
    model = _frozen(model, shapes) if freeze else model
    model, types = _typed(model, rewritten(model.proto, model.folder) if rewrite else None)
    samples = max(map(len, shapes.values()), default=1)
    if missing := [name for name in _open_shaped(types) if name not in shapes]:
        # A plan may leave out the shapes that the model declares.
        declared = inferred_types(model.proto, model.folder)
        fixed = {name: Value(name, declared[name]).static_shape for name in missing}
        shapes = {n: (s,) * samples for n, s in fixed.items() if s is not None} | dict(shapes)
    return _graph(model, types, shapes, samples)


def _sound_draft(model: Model, feeds: ort.Feeds, threads: int) -> Draft | None:
    """None if the host refuses a rewrite, or computes other sizes than those that it has folded."""
    try:
        draft = rewritten(model.proto, model.folder)
    except Exception as error:
        if not ort.has_raised(error):
            raise
        return None
    made = (name for node in model.proto.graph.node for name in node.output)
    if not (names := [name for name in made if name in draft.assumed]):
        return draft
    shapes = observed_shapes(
        without_declared_sizes(model.proto), names, [feeds], model.folder, threads
    )
    pairs = (pair for n in names for pair in zip(draft.assumed[n], shapes[n][0], strict=False))
    named: dict[object, int] = {}
    is_sound = all(
        seen == (size if isinstance(size, int) else named.setdefault(size, seen))
        for size, seen in pairs
    )
    return draft if is_sound else None


def _typed(model: Model, draft: Draft | None) -> tuple[Model, Mapping[str, onnx.TypeProto]]:
    if draft is None:
        return model, inferred_types(without_declared_sizes(model.proto), model.folder)
    release_memory()
    source = model.proto if draft.is_changed else None
    return replace(model, proto=draft.model, may_rewrite=True, source=source), draft.types


def _open_shaped(types: Mapping[str, onnx.TypeProto]) -> list[str]:
    values = (Value(name, type_proto) for name, type_proto in types.items())
    return [v.name for v in values if v.dtype is not None and v.static_shape is None]


def kept_shapes(graph: Graph) -> Shapes:
    """What `prepare_again` needs."""
    inputs = {argument.name for argument in graph.inputs}
    return {
        name: value.observed
        for name, value in graph.values.items()
        if value.observed and (value.static_shape is None or name in inputs)
    }


def _frozen(model: Model, shapes: Shapes) -> Model:
    """Fix each size of the inputs on which all samples agree."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    for value in proto.graph.input:
        seen = shapes.get(value.name, ())
        if len(set(map(len, seen))) == 1:
            dims = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*seen, strict=True)]
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, dims))
    return replace(model, proto=proto)


def _graph(
    model: Model, types: Mapping[str, onnx.TypeProto], shapes: Shapes, samples: int
) -> Graph:
    graph = model.proto.graph
    inputs = {value.name for value in graph.input}
    values = values_of(model.proto, types, model.folder)
    for name, value in values.items():
        static = value.static_shape
        observed = shapes.get(name, ()) if static is None else (static,) * samples
        values[name] = replace(value, observed=observed)
    opsets = {opset.domain: opset.version for opset in model.proto.opset_import}
    nodes = tuple(
        Node(
            index,
            proto,
            opsets.get(proto.domain, 1),
            inputs=tuple(values.get(name) for name in proto.input),
            outputs=tuple(values[name] for name in proto.output if name),
            reads=tuple(values[name] for name in names_read(proto)),
        )
        for index, proto in enumerate(graph.node)
    )
    shell = onnx.ModelProto()
    shell.CopyFrom(model.proto)
    del shell.graph.node[:]
    replace_all(shell.graph.initializer, (t for t in graph.initializer if t.name in inputs))
    open_stale_sizes(shell.graph, values)
    if (source := deepcopy(model.source)) is not None:
        open_stale_sizes(source.graph, values)
    interface = (model.inputs, model.overridable, model.outputs)
    origin = model.folder, model.sha256, model.folded
    return Graph(
        nodes, values, *interface, shell, *origin, may_rewrite=model.may_rewrite, source=source
    )
