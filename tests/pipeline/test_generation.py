"""Whole decoders. Prices are made up, so that the fewest regions and the narrowest weights win."""

import json
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import onnxruntime_genai
import pytest
from onnx import helper

import collage
from collage.cli.main import main
from collage.confirm.accuracy import worst_error
from collage.confirm.confirm import confirm
from collage.cost import Seconds, Unknown
from collage.cost.timing import representatives, weight_of
from collage.errors import InputError
from collage.graph.caches import caches_of
from collage.pipeline import decoding, stages
from collage.pipeline.genai import GenaiFolder, optimize_folder
from collage.precision.budget import terms_for
from collage.precision.metrics import METRICS
from tests.decoders import WORDS, Layer, exported, for_genai, generate, in_groups
from tests.kernels.test_grouped import RUNGS
from tests.nets import Net
from tests.strict import expecting

pytestmark = pytest.mark.usefixtures("lasting_workers")
needs_groups = pytest.mark.skipif(not RUNGS, reason="this CPU multiplies no bytes")
LAYER = Layer(heads=8, groups=2, size=32)


class Fewest:
    def estimate(self, candidates):
        def price(candidate):
            if candidate.on_host:
                return Seconds(9.0 if candidate.region.nodes[0].op == "If" else 2.0)
            prices = {"": 1.0, "grouped6": 0.5, "by_layer": 0.5}
            is_first = dict(candidate.variant).get("micro_kernel") in (None, "float32")
            if candidate.rung not in prices or not (
                candidate.rung or is_first or candidate.label == "nbits"
            ):
                return Unknown("not in this test")
            return Seconds(prices[candidate.rung])

        return {candidate: price(candidate) for candidate in candidates}


OPTIONS = {"backends": "tvm", "estimator": Fewest(), "threads": 2}


def host_for(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


def prompt(length, seed=0, batch=1):
    return np.random.default_rng(seed).integers(WORDS, size=(batch, length))


def built(model, folder, **options):
    """Without the race, which a model this small may lose."""
    plan = collage.partition(model, **OPTIONS | options)
    plan.save(folder / "plan.json")
    collage.build(model, folder / "plan.json").save(folder / "bundle")
    return plan, collage.load(folder / "bundle", strict=True)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    model, folder = exported(LAYER), tmp_path_factory.mktemp("exact")
    return (
        model,
        folder / "bundle",
        *built(model, folder, inputs=generate(host_for(model), prompt(20))),
    )


def test_a_layer_is_five_calls(exact):
    _, bundle, plan, _ = exact
    labels = Counter(region.label for region in plan.regions)
    assert (labels["siblings"], labels["cached"], labels["product"]) == (4, 2, 5)
    ops = {
        node.op_type
        for node in onnx.load(bundle / "model.onnx", load_external_data=False).graph.node
    }
    assert ops.isdisjoint({"Reshape", "Concat", "Slice", "ReduceMean", "Sigmoid", "Transpose"})


@pytest.mark.parametrize(("length", "batch"), [(1, 1), (70, 1), (6, 3)])
def test_it_generates_the_hosts_tokens(length, batch, exact):
    model, _, _, session = exact
    found, expected = (
        generate(own, prompt(length, 1, batch)) for own in (session, host_for(model))
    )
    assert len({feeds["input_ids"][0, 0] for feeds in expected}) > 4
    assert (
        worst_error(*([list(feeds.values()) for feeds in run] for run in (found, expected))) < 1e-5
    )


def test_a_nan_in_the_cache_gives_what_the_host_gives(exact):
    model, _, _, session = exact
    feeds = generate(host_for(model), prompt(9), 2)[1]
    feeds["past_key_values.1.key"][0, 1, 4, 0] = np.nan
    with expecting("declined 1 layers"):
        assert worst_error(session.run(None, feeds), host_for(model).run(None, feeds)) < 1e-5


def test_tied_and_joined_weights_are_stored_once(exact):
    model, bundle, _, _ = exact
    stored = sum(file.stat().st_size for file in bundle.glob("*.onnx.*"))
    assert stored < 1.05 * model.ByteSize()
    feeds = generate(host_for(model), prompt(9), 1)[0]
    plain = onnxruntime.InferenceSession(bundle / "source.onnx")
    assert worst_error(plain.run(None, feeds), host_for(model).run(None, feeds)) < 1e-6


def kl_in_generation(session, model):
    """Each side keeps its own cache."""
    host, tallies = host_for(model), []
    for seed in range(100, 104):
        calls = generate(host, prompt(20, seed))
        feeds = calls[0]
        for call in calls[1:]:
            _, *cache = session.run(None, feeds)
            feeds = call | dict(
                zip((name for name in call if name.startswith("past")), cache, strict=True)
            )
            tallies.append(
                METRICS["kl"].compare(session.run(None, feeds)[0], host.run(None, call)[0])
            )
    return METRICS["kl"].judge(tallies)[0]


def recorded(model):
    return [
        feeds
        for seed in range(6)
        for feeds in generate(host_for(model), prompt(30 + seed, seed), 5)
    ]


@needs_groups
@pytest.mark.parametrize("rule", ["kl", "logits:kl"])
def test_caches_are_judged_by_the_logits(rule, tmp_path):
    model = exported(LAYER)
    plan, session = built(model, tmp_path, inputs=recorded(model), accuracy={rule: 0.02})
    assert [score.output for score in plan.accuracy.scores] == ["logits"]
    assert sum(region.rung == "grouped6" for region in plan.regions) >= 5
    assert 1e-5 < kl_in_generation(session, model) < 0.02


def merged():
    """Both branches are the same decoder, and read the outer graph's weights."""
    net = Net(opset=18)
    names = exported(LAYER, 1, net)
    body = helper.make_graph(net.nodes, "body", [], map(helper.make_empty_tensor_value_info, names))
    for node in body.node:
        for own in (node.input, node.output):
            own[:] = [f"inner.{name}" if name in names else name for name in own]
    for output in body.output:
        output.name = f"inner.{output.name}"
    net.nodes = []
    net.If(
        net.input("use_cache_branch", np.array([True])),
        then_branch=body,
        else_branch=body,
        out=names,
    )
    return net.model(*names)


@needs_groups
def test_a_merged_decoders_steps_are_lowered(tmp_path):
    model = merged()
    assert caches_of(model) == {"present.0.key", "present.0.value"}
    plan, session = built(model, tmp_path, inputs=recorded(model), accuracy={"kl": 0.02})
    assert [region.rung for region in plan.regions] == ["by_layer"]
    assert plan.bodies["logits"]["then_branch"].is_lowered
    assert 1e-5 < kl_in_generation(session, model) < 0.02


def test_an_image_that_is_joined_to_another_is_no_cache():
    net = Net()
    image = net.input("image", np.ones((1, 3, 4, 4), np.float32))
    assert not caches_of(net.model(net.Concat(image, net.Relu(image), axis=2)))


def test_each_model_of_a_store_gets_the_rules_that_name_its_outputs():
    wanted = ["logits:kl=0.01", "hidden*:cosine=0.99"]
    assert terms_for(wanted, ["hidden_state"]) == {"hidden*:cosine": 0.99}
    assert terms_for(wanted, ["scores"]) is None
    assert terms_for(terms_for("error=0.1", ["scores"]), ["y"]) == {":error": 0.1}


def test_a_long_context_is_not_what_is_timed(monkeypatch):
    monkeypatch.setattr(decoding, "_STEP_BYTES", 50_000)
    host = host_for(exported(LAYER, 1))
    calls = [
        *generate(host, prompt(20), 12),
        *generate(host, prompt(300), 40),
        *generate(host, prompt(200), 1),
    ]
    step, first = timed = decoding.timed_calls(calls)
    assert step["attention_mask"].shape[1] < 40 and first["input_ids"].shape == (1, 128)
    assert np.array_equal(first["input_ids"], prompt(200)[:, :128])
    weights = list(map(weight_of, representatives(None, timed)))
    assert np.isclose(np.mean(weights), 1) and np.isclose(sum(weights[1:]) / weights[0], 32)
    assert len(decoding.judged_calls(calls)) == 3 + 11


def tokens_of(folder, prompts):
    model = onnxruntime_genai.Model(str(folder))
    settings = onnxruntime_genai.GeneratorParams(model)
    settings.set_search_options(max_length=120, min_length=120, batch_size=len(prompts[0]))
    generator = onnxruntime_genai.Generator(model, settings)
    for tokens in prompts:  # A second one follows a cache that is not empty.
        generator.append_tokens(np.int32(tokens))
        for _ in range(20):
            generator.generate_next_token()
    return [generator.get_sequence(i).tolist() for i in range(len(prompts[0]))]


GREEDY = ["--backends", "tvm", "--strategy", "greedy", "--estimator", "mock", "--budget", "1"]


def test_genai_runs_the_folder_in_one_buffer(tmp_path):
    source, texts = for_genai(LAYER, tmp_path / "source"), tmp_path / "texts"
    texts.mkdir()
    (texts / "a.TXT").write_text("Größe ist nicht alles.\r\n", encoding="utf-16")
    (texts / "b.txt").write_text("The ferry left the harbour a little after six.")
    command = [
        "optimize",
        str(source),
        "-o",
        str(tmp_path / "new"),
        "--inputs",
        str(texts),
        *GREEDY,
    ]
    assert main(command) == 0
    moved = (tmp_path / "new").rename(tmp_path / "moved")
    regions = json.loads((moved / "bundle/plan.json").read_text())["regions"]
    assert sum(region.get("label") == "cached" for region in regions) == 2
    for prompts in ([1 + prompt(30) // 2, 1 + prompt(9) // 2], [1 + prompt(7, batch=2) // 2]):
        assert tokens_of(moved, prompts) == tokens_of(source, prompts)
    with pytest.raises(InputError, match="is optimised already"):
        GenaiFolder.open(moved)


@pytest.mark.parametrize(
    ("options", "is_narrow"),
    [
        ({"accuracy": "kl=0.01"}, True),
        ({"accuracy": "kl=1e-11"}, False),
        ({"accuracy": "kl=0.01", "backends": "ort"}, False),
    ],
)
def test_a_budget_narrows_genais_caches_if_that_pays(options, is_narrow, tmp_path, monkeypatch):
    # A model this small may lose the race.
    monkeypatch.setattr(stages, "confirm", lambda *a, **own: confirm(*a, **own | {"obey": True}))
    source, new = for_genai(LAYER, tmp_path / "source"), tmp_path / "new"
    for number in range(4):
        (source / f"{number}.txt").write_text(
            f"The ferry left at {number} past six." * (number + 1)
        )
    options = {"backends": "tvm", "estimator": "mock", "budget": 1} | options
    result = optimize_folder(GenaiFolder.open(source), new, inputs=source, **options)
    graph = onnx.load(new / "bundle/model.onnx", load_external_data=False).graph
    types = {own.type.tensor_type.elem_type for own in graph.input if "past" in own.name}
    assert types == {onnx.TensorProto.FLOAT16 if is_narrow else onnx.TensorProto.FLOAT}
    if is_narrow:
        assert 0.009 < result.plan.accuracy.scores[0].limit < 0.01
        assert not any(node.op_type == "Cast" and "past" in node.input[0] for node in graph.node)
        assert "caches are float16" in result.notes[-1]
    # The second is padded, and takes the plain path.
    for prompts in ([1 + prompt(30) // 2, 1 + prompt(9) // 2], [np.tril(1 + prompt(7, 0, 2), 5)]):
        assert tokens_of(new, prompts) == tokens_of(source, prompts)


@needs_groups
def test_a_folder_of_four_bits_keeps_its_weights(tmp_path):
    source = for_genai(LAYER, tmp_path / "source", 1, in_groups)
    options = {"backends": "tvm", "strategy": "greedy", "estimator": "mock", "budget": 1}
    for _ in range(2):  # It may be written again.
        result = optimize_folder(GenaiFolder.open(source), tmp_path / "new", **options)
    assert sum(region.label == "nbits" for region in result.plan.regions) == 5
    assert "made up" in result.notes[-1]
    stored = sum(file.stat().st_size for file in (tmp_path / "new/bundle").glob("*.onnx.*"))
    assert stored < 1.15 * (source / "model.onnx").stat().st_size
    prompts = [1 + prompt(30) // 2]
    assert tokens_of(tmp_path / "new", prompts)[0][:33] == tokens_of(source, prompts)[0][:33]


@pytest.mark.parametrize(
    ("spoil", "options", "words"),
    [
        (lambda f: (f / "genai_config.json").write_text("{"), [], "names no decoder's file"),
        (lambda f: (f / "model.onnx").unlink(), [], "does not run as genai_config.json"),
        (
            lambda f: (f.parent / "new").mkdir() or (f.parent / "new/mine").touch(),
            [],
            "left untouched",
        ),
        (lambda f: None, ["--accuracy", "kl=0.01"], "pass real --inputs"),
        (lambda f: None, ["--inputs", "source"], "holds no prompts"),
        (lambda f: (f / "a.txt").touch(), ["--inputs", "source"], "under two tokens"),
    ],
)
def test_a_bad_folder_is_refused(spoil, options, words, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spoil(for_genai(Layer(1, 1, 32), tmp_path / "source", 1))
    assert main(["optimize", "source", "-o", "new", *options]) == 2
    assert words in capsys.readouterr().err
