"""What can go wrong only on a device."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_persample import PerSampleGradients
from tests.device.fits import Task, fit, private, table
from tests.devices import needs_a_device

pytestmark = [needs_a_device, pytest.mark.filterwarnings("ignore")]


def test_a_step_may_set_cudnn_flags():
    def loss(net, batch):
        with torch.backends.cudnn.flags(enabled=False):
            return F.cross_entropy(net(batch[0]), batch[1])

    fit(Task(nn.Linear(5, 3), loss), table(5), dp := private())
    assert dp.report().method == "graph"


def test_observed_gradients_outlast_the_move_to_the_cpu():
    task = fit(Task(nn.Linear(5, 3)), table(5), observer := PerSampleGradients(1))
    assert task.net.weight.is_cpu
    each, total = observer.latest.materialize(), observer.latest.weighted_sum(torch.ones(16))
    torch.testing.assert_close(each["net.weight"].sum(0), total["net.weight"])
    torch.testing.assert_close(observer.latest.gram().diagonal().sqrt(), observer.latest.norms())
