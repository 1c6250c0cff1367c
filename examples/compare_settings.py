"""Held-out accuracy on the digits for each clipping mode, bound and batch size, at an epsilon of 3.

python examples/compare_settings.py
"""

import argparse
import logging
import statistics
import warnings

import lightning as L

from lightning_persample import DifferentialPrivacy
from lightning_persample.recipes import Digits, DigitsCNN

STRIDE = 0.7  # learning rate times bound, at a batch size of 256

# (clipping, max_grad_norm, batch size, learning rate)
SETTINGS = [
    *[(mode, 1.0, 256, STRIDE) for mode in ("flat", "per_layer", "automatic", "adaptive")],
    *[("flat", bound, 256, STRIDE / bound) for bound in (0.1, 10.0, 100.0)],
    *[("flat", 1.0, size, STRIDE * size / 256) for size in (64, 1024)],
]


def run(clipping, bound, batch_size, lr, *, epochs, seed):
    L.seed_everything(seed, verbose=False)
    dp = DifferentialPrivacy(target_epsilon=3.0, delta=1e-5, max_grad_norm=bound, clipping=clipping)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(
        max_epochs=epochs,
        check_val_every_n_epoch=epochs,
        callbacks=[dp],
        accelerator="cpu",
        enable_model_summary=False,
        **quiet,
    )
    trainer.fit(DigitsCNN(lr=lr), datamodule=Digits(batch_size))
    return float(trainer.callback_metrics["val/accuracy"]), dp.noise_multiplier


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--quick", action="store_true", help="one run of one epoch for each setting")
    options = parser.parse_args()
    if options.quick:
        options.runs = options.epochs = 1
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")

    print("| Clipping | Bound | Batch size | Learning rate | Noise multiplier | Median accuracy | Range |")
    print("|---" * 7 + "|")
    for clipping, bound, size, lr in SETTINGS:
        runs = [run(clipping, bound, size, lr, epochs=options.epochs, seed=seed) for seed in range(options.runs)]
        scores = [score for score, _ in runs]
        accuracy = f"{statistics.median(scores):.3f} | {min(scores):.3f} to {max(scores):.3f}"
        print(f"| `{clipping}` | {bound:g} | {size} | {lr:.3g} | {runs[0][1]:.2f} | {accuracy} |", flush=True)


if __name__ == "__main__":
    main()
