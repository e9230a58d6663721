import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collage.confirm.accuracy import untipped, worst_error
from collage.graph.caches import narrow_caches
from collage.graph.extract import whole_model
from collage.graph.prepare import open_model, prepare
from collage.graph.region import Region
from tests.decoders import Layer
from tests.kernels.harness import backend_for, kernel, refusal, runnable_isas, unaligned
from tests.nets import Net, graph_of, noise

# The batch, the past and the new rows: steps, short and long prompts, and prompts in parts.
CALLS = [
    (1, 1, 1),
    (1, 0, 1),
    (2, 70, 1),
    (1, 300, 3),
    (3, 0, 4),
    (1, 0, 5),
    (2, 0, 61),
    (1, 90, 50),
]


def rewritten(model, feeds, folder):
    return whole_model(
        prepare(open_model(model, folder), [feeds], threads=1, freeze=False, rewrite=True)
    )


def assert_as_on_host(run, model, cases):
    host = onnxruntime.InferenceSession(model.SerializeToString())
    for feeds in cases:
        found = run({name: unaligned(x) for name, x in feeds.items()})
        found = found if isinstance(found, list) else [found]
        assert worst_error(found, host.run(None, feeds)) < 3e-6


@pytest.mark.parametrize("isa", runnable_isas())
def test_steps_and_prompts_of_an_exported_layer(isa, tmp_path):
    layer = Layer()
    feeds = layer.feeds(1, 7, 1)
    with kernel(rewritten(layer.model(), feeds, tmp_path), feeds, "cached", isa=isa) as run:
        cases = [layer.feeds(*call) for call in CALLS]
        cases += [
            layer.feeds(2, *rows, padding=30, spare=3) for rows in ((0, 40), (35, 2), (20, 1))
        ]
        assert_as_on_host(run, layer.model(), cases)


@pytest.mark.parametrize(
    "layer", [Layer(3, 3, 16, rotary=False, zeroes_nan=False), Layer(7, 1, 80)], ids=str
)
def test_other_heads(layer, tmp_path):
    feeds = layer.feeds(1, 0, 9)
    with kernel(rewritten(layer.model(), feeds, tmp_path), feeds, "cached") as run:
        cases = [layer.feeds(*call) for call in CALLS]
        cases += [layer.feeds(2, 0, new, padding=2) for new in (3, 30)]  # NaN, unless it is zeroed
        assert_as_on_host(run, layer.model(), cases)


def test_any_lengths(tmp_path):
    layer = Layer(6, 3, 16)
    feeds = layer.feeds(1, 7, 1)
    with kernel(rewritten(layer.model(), feeds, tmp_path), feeds, "cached") as run:

        @settings(max_examples=40)
        @given(st.integers(1, 3), st.integers(0, 600), st.integers(1, 30), st.integers(0, 40))
        def check(batch, past, new, padding):
            assert_as_on_host(run, layer.model(), [layer.feeds(batch, past, new, padding)])

        check()


def test_what_the_host_would_answer_otherwise_is_declined(tmp_path):
    layer = Layer()
    feeds = layer.feeds(1, 7, 1)
    hidden_nan, step_nan, short_mask = layer.feeds(1, 0, 60), layer.feeds(1, 9, 1), dict(feeds)
    hidden_nan["v"][0, -1, 0] = step_nan["past_keys"][0, 0, 3, 0] = np.nan
    short_mask["mask"] = feeds["mask"][..., :1]
    with kernel(rewritten(layer.model(), feeds, tmp_path), feeds, "cached") as run:
        for case in (hidden_nan, step_nan, short_mask):
            with pytest.raises(Exception, match="declined"):
                run(case)


def cross_attention():
    net = Net()
    queries = net.input("q", noise(1, 1, 64), [None, None, 64])
    keys, values = (net.input(n, noise(1, 2, 9, 32), [None, 2, None, 32]) for n in "kv")
    bias = net.input("bias", noise(1, 1, 1, 9), [None] * 4)
    queries = net.Transpose(net.Reshape(queries, [0, -1, 2, 32]), perm=[0, 2, 1, 3])
    scores = net.MatMul(queries, net.Transpose(keys, perm=[0, 1, 3, 2]))
    return net.model(
        net.MatMul(net.Softmax(net.Add(net.Div(scores, 6.0), bias)), values)
    ), net.feeds


def test_beams_against_an_encoders_keys():
    model, feeds = cross_attention()
    cases = [
        {"q": noise(beams, new, 64), "bias": noise(beams, 1, 1, keys)}
        | {name: noise(beams, 2, keys, 32, seed=ord(name)) for name in "kv"}
        for beams, new, keys in ((1, 1, 1500), (5, 1, 33), (2, 4, 1), (1, 20, 70))
    ]
    with kernel(model, feeds, "cached") as run:
        assert_as_on_host(run, model, cases)


def test_a_cache_whose_length_is_needed_first_stays_with_the_host(tmp_path):
    net = Net()
    past, new = (net.input(n, noise(1, 2, 1, 16), [1, 2, None, 16]) for n in ("past", "new"))
    keys, values = (net.Concat(past, new, axis=2) for _ in range(2))
    bias = net.Cast(net.Range(0, net.Gather(net.Shape(keys), 2), 1), to=1)
    scores = net.Add(net.MatMul(new, net.Transpose(keys, perm=[0, 1, 3, 2])), bias)
    graph = graph_of(net.model(net.MatMul(net.Softmax(scores), values), keys), net.feeds, tmp_path)
    (offer,) = (o for o in backend_for().rule().offers(Region.whole(graph)) if o.label == "cached")
    assert [n.op for n in offer.region.nodes] == ["Transpose", "MatMul", "Add", "Softmax", "MatMul"]


@pytest.mark.parametrize(
    ("layer", "form"),
    [
        (Layer(), {}),
        (Layer(3, 1, 64), {"is_packed": False, "turned": 32, "scale": 0.3}),
        (Layer(2, 2, 16, rotary=False), {}),
    ],
)
def test_group_query_attention(layer, form):
    model, packing = layer.fused_model(**form), {"is_packed": form.get("is_packed", True)}
    calls = [([0], 1), ([0, 0], 50), ([9], 1), ([9, 300, 2], 1), ([40], 3), ([40], 30)]
    cases = [layer.fused_feeds(*call, room, **packing) for call in calls for room in (None, 350)]
    with kernel(model, cases[4], "cached") as run:
        assert_as_on_host(run, model, cases)


@pytest.mark.parametrize("layer", [Layer(), Layer(3, 1, 48)])
def test_caches_in_float16(layer):
    model, pasts = layer.fused_model(), ["past_keys", "past_values"]
    narrow_caches(
        model.graph, dict(zip(pasts, (o.name for o in model.graph.output[1:]), strict=True))
    )
    calls = [([0], 1), ([0, 0], 50), ([9], 1), ([9, 300, 2], 1), ([40], 3), ([15], 4), ([40], 30)]
    cases = [layer.fused_feeds(*call, room) for call in calls for room in (None, 350)]
    cases = [feeds | {name: np.float16(feeds[name]) for name in pasts} for feeds in cases]
    host = onnxruntime.InferenceSession(model.SerializeToString())
    with kernel(model, cases[4], "cached") as run:
        for feeds in cases:
            expected = host.run(None, feeds)
            assert worst_error(list(map(untipped, run(feeds), expected)), expected) < 3e-6


def test_lengths_beyond_the_buffer_are_declined():
    layer = Layer()
    feeds = layer.fused_feeds([9], 1)
    wrong = [{"lengths": np.int32([n])} for n in (-5, 10)] + [{"total": np.array(401, np.int32)}]
    with kernel(layer.fused_model(), feeds, "cached") as run:
        for change in wrong:
            with pytest.raises(Exception, match="declined"):
                run(feeds | change)


@pytest.mark.parametrize(
    "rare", [{"local_window_size": 4}, {"softcap": 2.0}, {"rotary_interleaved": 1}]
)
def test_rare_forms_are_refused(rare, tmp_path):
    model, feeds = Layer().fused_model(**rare), Layer().fused_feeds([9], 1)
    assert refusal(model, feeds, "cached", tmp_path) == "it has a rare form"
