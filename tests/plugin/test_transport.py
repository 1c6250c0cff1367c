"""What a worker sends arrives as it was made, and what the steps return is joined in order."""

from dataclasses import dataclass

import numpy as np
import torch

from tests.plugin.parts import Net, bags, loader, trainer


class Image(torch.Tensor):
    pass


def odd_tensors(samples):
    generator = torch.Generator().manual_seed(0)
    image = torch.randn(2, 3, 4, 5, generator=generator)
    tagged = image.as_subclass(Image)
    tagged.tag = "rgb"
    return {
        "channels last": image.contiguous(memory_format=torch.channels_last),
        "strided": image[:, 1, ::2],
        "expanded": torch.arange(3).expand(2, 3),
        "scalar": torch.tensor(True),
        "empty": torch.zeros(0, 3),
        "bf16": image.bfloat16(),
        "conjugate": torch.complex(image, image).conj(),
        "sparse": torch.eye(3).to_sparse(),
        "subclass": tagged,
    }


def test_tensors_of_every_kind_cross_from_a_worker():
    model = Net()
    model.predict_step = lambda batch: arrived.append(batch)
    arrived = []
    trainer(strategy="per_sample").predict(model, loader(range(1), collate_fn=odd_tensors, num_workers=1))
    (batch,) = arrived
    torch.testing.assert_close(batch, odd_tensors(None))
    assert batch["channels last"].is_contiguous(memory_format=torch.channels_last)
    assert type(batch["subclass"]) is Image and batch["subclass"].tag == "rgb"


@dataclass
class Result:
    first: np.ndarray
    names: list


def test_outputs_of_every_kind_are_joined():
    class Predicting(Net):
        def predict_step(self, batch):
            x, y = batch
            return y, Result(x[:, 0, 0].numpy(), [f"label {label}" for label in y]), None, x.sum()

    data = bags((2, 2, 5, 5, 1))
    ((labels, result, nothing, sums),) = trainer(strategy="per_sample").predict(
        Predicting(), loader(data, batch_size=5)
    )
    assert labels.tolist() == [0, 1, 2, 0, 1] and nothing is None and len(sums) == 3
    assert result.first.tolist() == [x[0, 0].item() for x, _ in data]
    assert result.names == [f"label {y}" for _, y in data]
