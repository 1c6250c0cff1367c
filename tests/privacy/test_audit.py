import math
import runpy
from pathlib import Path

import pytest

script = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "audit.py"))
FAULTS, audit, lower_bound = script["FAULTS"], script["audit"], script["lower_bound"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_audit_exceeds_the_reported_epsilon_only_under_a_fault(fault):
    result = audit(epsilon=1.0, delta=1e-9, canaries=3000, steps=16, confidence=0.99999, fault=fault)
    assert (result.lower_bound > result.reported) == (fault != "none"), result


@pytest.mark.slow
def test_a_clamped_loss_shows_nothing():
    result = audit(epsilon=1.0, delta=1e-9, canaries=48, steps=48, confidence=0.9999, fault="a clamped loss")
    assert result.lower_bound <= result.reported, result


def test_the_lower_bound_where_it_can_be_worked_by_hand():
    # With every guess right and no delta, the chance is p ** guesses, where p / (1 - p) = exp(epsilon).
    p = 0.05 ** (1 / 100)
    assert lower_bound(100, 100, 100, 0, 0.95) == pytest.approx(math.log(p / (1 - p)))
    assert lower_bound(100, 100, 100, 1e-4, 0.95) < lower_bound(100, 100, 100, 0, 0.95)
    assert lower_bound(100, 100, 55, 0, 0.95) == 0
