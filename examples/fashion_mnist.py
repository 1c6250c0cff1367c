"""Private accuracy on Fashion-MNIST, with correlated noise or with averaged weights.

    python examples/fashion_mnist.py FOLDER --model mlp --bands 16 --lr 6 --runs 5
    python examples/fashion_mnist.py FOLDER --model cnn

FOLDER holds the four .gz files of the dataset. Debian's package dataset-fashion-mnist installs them. The CNN and its
settings are the end-to-end ones of Tramèr and Boneh (arXiv:2011.11660). An average of the weights is computed from
released steps alone, so it costs no privacy.
"""

import argparse
import gzip
import math
import statistics
import struct
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from lightning_persample import PrivateTraining


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.Tanh(), nn.Linear(64, 10))


def cnn():
    first = nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)
    second = nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10))


MODELS = {"mlp": mlp, "cnn": cnn}
DEFAULTS = {
    "mlp": {"epochs": 3, "batch_size": 256, "lr": 3.0},
    "cnn": {"epochs": 40, "batch_size": 2048, "lr": 4.0},
}


def read_idx(path, dimensions):
    """An array of bytes in the IDX format: a code for the type, the shape, and then the values."""
    start = 4 + 4 * dimensions
    try:
        data = gzip.decompress(path.read_bytes())
        code, *shape = struct.unpack(f">{1 + dimensions}I", data[:start])
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise SystemExit(f"Cannot read {path}: {error}. Give the folder with Fashion-MNIST's .gz files.") from error
    if code != 0x800 + dimensions or not 0 < math.prod(shape) == len(data) - start:
        raise SystemExit(f"{path} is not a whole IDX file of bytes with {dimensions} dimensions.")
    return torch.frombuffer(bytearray(data[start:]), dtype=torch.uint8).view(shape)


def read(folder, part):
    """Images `[N, 1, 28, 28]` from 0 to 1, and labels. Scaling by the data's own mean would not be private."""
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz", 3)
    labels = read_idx(folder / f"{part}-labels-idx1-ubyte.gz", 1)
    if images.shape != (len(labels), 28, 28) or labels.max() > 9:
        raise SystemExit(f"The {part} files in {folder} must hold 28 by 28 images, each with a label from 0 to 9.")
    return images[:, None] / 255, labels.long()


def train(model, images, labels, *, epsilon, bands, epochs, batch_size, lr):
    """Returns the average of about the last twentieth of the steps' weights, and the epsilon that was spent."""
    private = PrivateTraining(
        model,
        DataLoader(list(zip(images, labels, strict=True)), batch_size=batch_size),
        epochs=epochs,
        target_epsilon=epsilon,
        delta=1e-5,
        max_grad_norm=0.1,
        micro_batch_size=384,
        bands=bands,
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(max(1 - 20 / (epochs * len(private)), 0)))
    for _ in range(epochs):
        for draw in private:
            draw.backward(lambda batch: F.cross_entropy(model(batch[0]), batch[1]))
            optimizer.step()
            averaged.update_parameters(model)
    return averaged, private.epsilon


@torch.no_grad()
def accuracy(model, images, labels):
    return (model(images).argmax(1) == labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=MODELS, default="mlp")
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--bands", type=lambda text: text if text == "auto" else int(text), default=1)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--quick", action="store_true", help="1 epoch")
    given = parser.parse_args()
    if given.runs < 1:
        parser.error("--runs must be 1 or more")
    settings = {
        name: usual if vars(given)[name] is None else vars(given)[name] for name, usual in DEFAULTS[given.model].items()
    }
    if given.quick:
        settings["epochs"] = 1

    training, test, results = read(given.folder, "train"), read(given.folder, "t10k"), []
    for run in range(1, given.runs + 1):
        model = MODELS[given.model]()
        averaged, spent = train(model, *training, epsilon=given.epsilon, bands=given.bands, **settings)
        results.append((accuracy(model, *test), accuracy(averaged, *test)))
        print(
            f"Run {run}: epsilon {spent:.3f}, accuracy {results[-1][0]:.4f}, averaged {results[-1][1]:.4f}", flush=True
        )
    last, mean = map(statistics.mean, zip(*results, strict=True))
    print(f"Mean accuracy {last:.4f} with the last weights, and {mean:.4f} with averaged weights")


if __name__ == "__main__":
    main()
