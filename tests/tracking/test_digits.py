"""Whether the statistics tell the truth about real data."""

import statistics

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_persample import PerSampleGradients
from lightning_persample.recipes import Digits, DigitsCNN
from lightning_persample.tracking._history import HistoryLogger, read_history
from tests.tracking.fits import Classifier, private, quiet_trainer


def digits():
    data = load_digits()
    return torch.tensor(data.data[:1437] / 16, dtype=torch.float32), torch.tensor(data.target[:1437])


@pytest.mark.slow
def test_mean_norms_find_flipped_labels():
    images, truth = digits()
    flipped = torch.randperm(len(truth)) < 0.05 * len(truth)
    labels = torch.where(flipped, (truth + torch.randint_like(truth, 1, 10)) % 10, truth)
    observer = PerSampleGradients(every_n_steps=1)
    loader = DataLoader(TensorDataset(images, labels), batch_size=64, shuffle=True)
    quiet_trainer(observer, max_epochs=8).fit(Classifier(64, 32, 10, lr=0.5), loader)
    assert roc_auc_score(flipped, observer.item_norms) >= 0.98


def exact_norms(net, images, labels):
    def loss(weights, image, label):
        return cross_entropy(functional_call(net, weights, image[None]), label[None])

    weights = {name: weight.detach() for name, weight in net.named_parameters()}
    gradients = vmap(grad(loss), in_dims=(None, 0, 0))(weights, images, labels)
    return torch.cat([gradient.flatten(1) for gradient in gradients.values()], 1).norm(dim=1)


def clipped_fraction_errors(folder, seed, epochs=10):
    """Of each logged row, at batch 64 and epsilon 3, against the whole dataset's fraction over the row's window."""
    images, labels = digits()
    privacy = private(noise_multiplier=None, target_epsilon=3.0, max_grad_norm=2.0, seed=seed)
    exact, windows = [], []
    watch = LambdaCallback(
        on_train_batch_start=lambda _, module, *__: exact.append(exact_norms(module.net, images, labels) > 2),
        on_train_batch_end=lambda *_: windows.append(privacy._state.statistics().steps),
    )
    trainer = quiet_trainer(privacy, watch, max_epochs=epochs, log_every_n_steps=5, logger=HistoryLogger(folder))
    trainer.fit(Classifier(64, 16, 10, lr=0.25), DataLoader(TensorDataset(images, labels), batch_size=64))
    fractions = torch.stack(exact).float().mean(1)
    assert fractions.max() - fractions.min() > 0.4, "a constant guess would pass"
    logged = read_history(folder)["grad_norm/clipped_fraction"]
    return [abs(value - fractions[step + 1 - windows[step] : step + 1].mean().item()) for step, value in logged.items()]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*seed")
def test_the_noisy_clipped_fraction_is_near_the_exact_one(tmp_path):
    assert statistics.median(clipped_fraction_errors(tmp_path, seed=0)) < 0.1


def curve_errors(folder, seed):
    """By key, the demo's relative errors after the first epoch, against the true means over the same windows."""
    torch.manual_seed(0)
    privacy = private(noise_multiplier=None, target_epsilon=3.0, statistics="exact", seed=seed)
    trainer = quiet_trainer(
        privacy, max_epochs=30, log_every_n_steps=3, logger=HistoryLogger(folder), limit_val_batches=0
    )
    trainer.fit(DigitsCNN(), Digits())
    history = read_history(folder)
    steps = [step for step in history["privacy/max_grad_norm"] if step >= trainer.num_training_batches]
    return {
        key: [abs(history[key][step] / history["not_private/" + key][step] - 1) for step in steps]
        for key in ("train/loss", "train/accuracy")
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*seed")
def test_the_demos_curves_are_within_a_tenth_for_nine_rows_in_ten(tmp_path):
    for errors in curve_errors(tmp_path, seed=0).values():
        assert sum(error <= 0.1 for error in errors) >= 0.9 * len(errors) > 50
