import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collage.confirm.accuracy import worst_error
from tests.kernels.harness import kernel, refusal, runnable_isas
from tests.nets import Net, noise, on_host

TOLERANCE = 5e-6


def layer(op, features, hidden, direction, *, states=True, wanted="yhc", **attributes):
    """The model, and a function that gives its feeds."""
    net, count, gates = Net(), 1 + (direction == "bidirectional"), {"LSTM": 4, "GRU": 3}[op]
    kept = "hc"[: gates - 2]

    def feeds_for(steps, batch):
        feeds = {"x": noise(steps, batch, features)}
        if states:
            feeds["lengths"] = np.int32(steps - np.arange(batch) % steps)
            feeds |= {f"{n}0": noise(count, batch, hidden, seed=ord(n)) for n in kept}
        return feeds

    x, *more = (net.input(name, a, [None] * a.ndim) for name, a in feeds_for(5, 2).items())
    weights = [noise(count, gates * hidden, n, seed=n) / n**0.5 for n in (features, hidden)]
    weights += [noise(count, 2 * gates * hidden)] * states
    if op == "GRU":
        attributes = {"linear_before_reset": 1} | attributes
    outputs = ["y", *kept]
    attributes |= {"hidden_size": hidden, "direction": direction}
    getattr(net, op)(x, *weights, *more, out=outputs, **attributes)
    return net.model(*(name for name in outputs if name in wanted)), feeds_for


def assert_runs(model, feeds_for, sizes, isa=None):
    with kernel(model, feeds_for(5, 2), "recurrent", isa=isa) as run:
        for feeds in (feeds_for(*size) for size in sizes):
            found = run(feeds) if model.graph.output[1:] else [run(feeds)]
            assert worst_error(found, on_host(model, feeds)) < TOLERANCE


@settings(max_examples=6)
@given(
    st.sampled_from(["LSTM", "GRU"]),
    st.integers(1, 70),
    st.integers(1, 70),
    st.sampled_from(["forward", "reverse", "bidirectional"]),
    st.booleans(),
    st.sampled_from(["yhc", "y", "h"]),
)
def test_any_size_and_direction(op, features, hidden, direction, states, wanted):
    sizes = [(1, 1), (100, 1), (7, 4), (9, 11), (6, 53)]
    assert_runs(*layer(op, features, hidden, direction, states=states, wanted=wanted), sizes)


@pytest.mark.parametrize("isa", runnable_isas())
def test_each_instruction_set(isa):
    op = "GRU" if "vnni" in isa else "LSTM"
    assert_runs(*layer(op, 420, 21, "bidirectional"), [(20, 1), (11, 9)], isa)


def test_declines_an_empty_sequence():
    model, feeds_for = layer("GRU", 8, 20, "bidirectional")
    with (
        kernel(model, feeds_for(5, 2), "recurrent") as run,
        pytest.raises(Exception, match="declined"),
    ):
        run(feeds_for(5, 2) | {"lengths": np.int32([5, 0])})


@pytest.mark.parametrize(
    ("op", "attributes", "reason"),
    [
        ("LSTM", {"clip": 1.0}, "rare form"),
        ("LSTM", {"input_forget": 1}, "rare form"),
        ("LSTM", {"activations": ["Sigmoid", "Relu", "Tanh"]}, "activations"),
        ("GRU", {"linear_before_reset": 0}, "resets before"),
    ],
)
def test_other_forms_are_refused(op, attributes, reason, tmp_path):
    model, feeds_for = layer(op, 8, 8, "forward", **attributes)
    assert reason in refusal(model, feeds_for(5, 2), "recurrent", tmp_path)
