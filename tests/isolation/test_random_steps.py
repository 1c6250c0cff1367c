import pytest

from tests.isolation.random_steps import outcome


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 200, 10))
def test_an_interaction_that_one_item_sets_off_is_refused_or_bounded(first):
    assert {outcome(seed) for seed in range(first, first + 10)} <= {"refused", "bounded"}
