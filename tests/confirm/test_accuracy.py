from math import inf, nan

import numpy as np
import pytest

from collage.confirm.accuracy import error, untipped


@pytest.mark.parametrize(
    ("actual", "expected", "found"),
    [
        (np.float32([1, -4]), np.float32([2, -4]), 0.25),
        (np.float32([inf, nan, 1]), np.float32([inf, nan, 2]), 0.5),
        (np.float32([]), np.float32([]), 0),
        (np.float32([nan, 1]), np.float32([1, 1]), inf),
        (np.float32([-inf]), np.float32([inf]), inf),
        (np.float32([1e-9]), np.float32([0]), inf),
        (np.float32([1]), np.float32(1), inf),
        (np.float64([1]), np.float32([1]), inf),
        (np.int64([2**40]), np.int64([2**40 + 1]), inf),
        ([{"cat": 0.25}], [{"cat": 0.5}], 0.5),
        ([], [np.float32(1)], inf),
        (np.float32([-3.4e38, 1, 4]), np.float32([-3.4e38, 2, 4]), 0.25),
        (np.float32([-1e9, -1e4, 1, 4]), np.float32([-1e9, -1e4, 2, 4]), 0.25),
        (np.float32([-1024, 4]), np.float32([-2048, 4]), 0.5),
        (np.float32([1, 64, 2048]), np.float32([2, 64, 2048]), 1 / 2048),
    ],
)
def test_error(actual, expected, found):
    assert error(actual, expected) == found


def test_only_neighbours_in_float16_count_as_equal():
    expected, step = np.float16([1, 1, 1, np.nan]), 2.0**-10
    actual = np.float16([1 + step, 1 + 2 * step, 1 - step / 2, 0])
    assert untipped(actual, expected).tolist() == [1, 1 + 2 * step, 1, 0]
    assert untipped(wide := np.float32([1 + 2.0**-23]), np.float32([1])) is wide
