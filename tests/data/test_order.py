from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from primus.data.order import mixed, shares_of_the_rest, shuffled


@settings(deadline=None, max_examples=40)
@given(st.integers(1, 300), st.integers(0, 2**32))
def test_a_shuffle_takes_every_item_once(count, seed):
    assert sorted(shuffled(index, count, seed) for index in range(count)) == list(range(count))


def test_a_shuffle_of_a_trillion_items_spreads_neighbours_evenly():
    tenths = Counter(shuffled(index, 10**12, 0) // 10**11 for index in range(2000))
    # 200 expected in each, with a standard deviation of 13.
    assert all(150 < tenths[tenth] < 250 for tenth in range(10))


@settings(deadline=None, max_examples=40)
@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5))
def test_mixing_skips_no_sample_and_keeps_to_the_weights_all_along(weights):
    shares, given_so_far = shares_of_the_rest(weights), [0] * len(weights)
    for index in range(200):
        source, number = mixed(index, shares)
        assert number == given_so_far[source]
        given_so_far[source] += 1
        for count, weight in zip(given_so_far, weights, strict=True):
            assert abs(count - (index + 1) * weight / sum(weights)) <= len(weights)
