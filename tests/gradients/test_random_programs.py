import pytest

from tests.gradients.random_programs import outcome


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("first", range(0, 100, 20))
def test_a_random_program_is_replayed_exactly(first):
    outcomes = [outcome(seed) for seed in range(first, first + 20)]
    assert "loop" not in outcomes and outcomes.count("graph") >= 15
