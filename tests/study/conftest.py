import itertools

import pytest

from lightning_persample import PrivacyBudget


@pytest.fixture
def new_budget():
    numbers = itertools.count()
    return lambda **terms: PrivacyBudget(f"study{next(numbers)}.json", **{"epsilon": 3, "delta": 1e-5, **terms})
