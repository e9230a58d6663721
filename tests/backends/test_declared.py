import pytest

from collage.plan.target import BackendSpec
from tests.search import tiny


@pytest.mark.parametrize("ops", ["Abs Relu", "ABS relu", "abs RELU com.example.Other"])
def test_letter_case_changes_nothing_and_the_host_takes_only_the_rest(ops):
    search = tiny.search(tiny.graph(tiny.DIAMOND), tiny.declared("npu", ops, mock_cost=1000))
    assert tiny.placed(tiny.best(search).candidates) == {"ab": "npu", "c": "ort", "d": "ort"}


def test_a_listed_host_competes():
    npu = tiny.declared("npu", "*", mock_cost=1000)
    search = tiny.search(tiny.graph(tiny.CHAIN), npu, BackendSpec("ort"))
    assert tiny.placed(tiny.best(search).candidates) == dict.fromkeys("abc", "ort")
