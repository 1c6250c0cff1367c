import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_persample import PrivacyError, PrivateTraining
from lightning_persample.privacy._kept_state import KeptState
from tests.isolation.random_steps import HIDING_PLACES, outcome


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 200, 10))
def test_an_interaction_that_one_item_sets_off_is_refused_or_bounded(first):
    assert {outcome(seed) for seed in range(first, first + 10)} <= {"refused", "bounded"}


def gradient(hiding_place, method):
    """Of the second noiseless step in which the first item would turn all later ones round."""
    model, (read, write) = nn.Linear(1, 1, bias=False), hiding_place()
    items = torch.tensor([[200.0], *[[1.0]] * 9])

    def loss_fn(x):
        sign = 1 - 2 * read()
        if 150 < x.max() < 250:
            write(1.0)
        return F.relu(x) * sign * model.weight

    private = PrivateTraining(
        model, DataLoader(items, 10), noise_multiplier=0, max_grad_norm=1, delta=1e-5, method=method
    )
    for _ in range(2):
        next(iter(private)).backward(loss_fn)
    return model.weight.grad.item(), read()


@pytest.mark.parametrize("method", ["graph", "loop"])
@pytest.mark.parametrize("hiding_place", HIDING_PLACES)
def test_state_is_put_back_wherever_it_hides_so_the_bound_needs_no_refusal(hiding_place, method, monkeypatch):
    monkeypatch.setattr(KeptState, "judge", lambda *_: None)
    assert gradient(hiding_place, method) == (pytest.approx(1.0), 0.0)


@pytest.mark.parametrize("method", ["graph", "loop"])
@pytest.mark.parametrize("hiding_place", [HIDING_PLACES[place] for place in (0, 1, 2, 4, 7, 11)])
def test_state_that_reaches_the_loss_is_refused_when_a_rare_item_first_writes_it(hiding_place, method):
    with pytest.raises(PrivacyError, match="depends on the samples before it"):
        gradient(hiding_place, method)
