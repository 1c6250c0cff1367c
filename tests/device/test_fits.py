"""What can go wrong only on a device."""

import copy
import random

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


@torch.library.custom_op("tests::half_only", mutates_args=())
def half_only(x: torch.Tensor) -> torch.Tensor:
    if x.dtype != torch.bfloat16:
        raise RuntimeError("This kernel takes only half precision, as flash-attn's do.")
    return 2 * x


half_only.register_autograd(lambda ctx, grad: 2 * grad)


def test_a_kernel_that_takes_only_half_precision_is_replayed():
    task = Task(nn.Linear(5, 3), lambda net, batch: F.cross_entropy(half_only(net(batch[0])), batch[1]))
    loader, tasks = table(5, count=4), {method: copy.deepcopy(task) for method in ("graph", "loop")}
    for method, each in tasks.items():
        fit(each, loader, private(method=method, noise_multiplier=0.0), precision="bf16-mixed", max_steps=1)
    steps = [each.net.weight - task.net.weight for each in tasks.values()]
    assert (steps[0] - steps[1]).norm() < 0.02 * steps[1].norm()


def test_a_sum_whose_order_varies_is_not_taken_for_kept_state():
    order = random.Random(0)

    def loss(net, batch):
        terms = net[0](batch[0])
        return F.cross_entropy(net[1](sum(terms[:, i] for i in order.sample(range(12), 12))), batch[1])

    for _ in range(6):
        task = Task(nn.ModuleList([nn.Linear(4, 32), nn.Linear(32, 3)]), loss)
        fit(task, table(12, 4, count=4), dp := private(method="loop"), precision="bf16-mixed", max_steps=1)
        assert dp.steps == 1
