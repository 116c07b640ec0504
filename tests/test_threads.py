import itertools
import threading

import pytest

from embryo_dist.threads import read_ahead


def test_results_keep_their_order_when_later_ones_finish_first():
    finished = [threading.Event() for _ in range(4)]

    def make(number):
        assert number == 3 or finished[number + 1].wait(60)
        finished[number].set()
        return number

    assert list(read_ahead(make, range(4), threads=4, window=3)) == [0, 1, 2, 3]


def test_no_more_than_the_window_is_taken_ahead():
    items = itertools.count()
    results = read_ahead(str, items, threads=2, window=5)
    assert [next(results), next(results)] == ["0", "1"]
    assert next(items) == 2 + 5


def test_a_failure_is_raised_in_its_place():
    results = read_ahead(lambda number: 1 / number, [1, 0, 2], threads=2, window=5)
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)
