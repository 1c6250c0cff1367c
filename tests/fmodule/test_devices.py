import pytest
import torch
from torch import nn

from lightning_persample.fmodule import with_multi_gpus


class Traveller(nn.Linear):
    """Notes where it is sent. Without a GPU the only other device is meta, from which no data comes back."""

    def __init__(self, device="cpu"):
        super().__init__(1, 1, device=device)
        self.trips = []

    def to(self, device):
        self.trips.append(str(device))
        return self


class Client:
    def __init__(self, device):
        self.device = device

    @with_multi_gpus
    def run(self, model, work, *args, **kwargs):
        return work(*args, **kwargs)


def test_nested_arguments_go_to_the_device_and_other_containers_stay_the_callers():
    def work(batch, log, *, extra):
        log.extend([batch["x"][0].device.type, batch["name"], extra.device.type])

    model, log = Traveller(), []
    Client("meta").run(model, work, {"x": [torch.ones(1)], "name": "a"}, log, extra=torch.ones(1))
    assert log == ["meta", "a", "meta"] and model.trips == ["meta", "cpu"]


def test_nested_results_go_to_the_models_device():
    result = Client("cpu").run(Traveller("meta"), lambda: [torch.ones(1), {"deep": (nn.Linear(1, 1), 3)}])
    assert result[0].is_meta and result[1]["deep"][0].weight.is_meta and result[1]["deep"][1] == 3


def test_every_module_returns_after_an_exception():
    model, teacher = Traveller(), Traveller()
    with pytest.raises(ZeroDivisionError):
        Client("meta").run(model, lambda teachers: 1 / 0, [teacher])
    assert model.trips == teacher.trips == ["meta", "cpu"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_round_trip_to_the_gpu():
    model, x = nn.Linear(2, 2), torch.ones(2)
    torch.testing.assert_close(Client("cuda").run(model, model, x), model(x))
