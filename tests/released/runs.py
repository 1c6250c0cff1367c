"""The small runs behind the files in this folder. `python -m tests.released.runs NAME` writes a release's set."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import default_collate

from lightning_persample import PerSampleGradients
from tests.plugin.parts import Net, bags, loader, pad, private, rows, trainer

# Each is the callback's options, the Trainer's, the middle layer, the data and its collate function.
SEEDED = {
    "flat": ({}, {}, nn.Tanh, rows, default_collate),
    "target": (dict(target_epsilon=3.0, total_steps=8), {}, nn.Tanh, rows, default_collate),
    "per_layer": (dict(clipping="per_layer", statistics="off"), {}, nn.Tanh, rows, default_collate),
    "automatic": (dict(clipping="automatic"), dict(accumulate_grad_batches=2), nn.Tanh, rows, default_collate),
    "adaptive": (dict(clipping="adaptive"), {}, nn.Tanh, rows, default_collate),
    "dropout": ({}, {}, nn.Dropout, rows, default_collate),
    "loop": (dict(method="loop"), {}, nn.Dropout, rows, default_collate),
    "padded": ({}, {}, nn.Tanh, bags, pad),
}
CHECKPOINTED = ("flat", "target", "adaptive")
SAVED_AT, LENGTH = 4, 8
COMMAND = ["model.channels=1", "logger=none", "trainer.max_epochs=1", "trainer.enable_progress_bar=false"]


def seeded_run(name, steps=LENGTH, resume=None):
    options, trainer_options, middle, data, collate = SEEDED[name]
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "seed=")
        model, dp = Net(middle()), private(seed=7, **options)
    fitted = trainer(dp, max_steps=steps, **trainer_options)
    fitted.fit(model, loader(data(), collate_fn=collate), ckpt_path=resume)
    return model, dp, fitted


def record(folder):
    folder.mkdir()
    results = {}
    for name in SEEDED:
        results[name] = {"epsilon": seeded_run(name)[1].epsilon}
    (folder / "seeded.json").write_text(json.dumps(results) + "\n")
    for name in CHECKPOINTED:
        seeded_run(name, SAVED_AT)[2].save_checkpoint(folder / f"{name}.ckpt")
    observed = trainer(PerSampleGradients(1), max_epochs=1)
    observed.fit(Net(), loader())
    observed.save_checkpoint(folder / "observer.ckpt")
    with tempfile.TemporaryDirectory() as scratch:
        _run_the_command(scratch)
        for name in "run", "killed", "sweep":
            ignored = shutil.ignore_patterns("*.png", ".*", "multirun.yaml")
            shutil.copytree(Path(scratch, name), folder / name, ignore=ignored)
    for path in folder.glob("*/checkpoints/last.ckpt"):
        forget_folders(path)


def forget_folders(path):
    """ModelCheckpoint stores absolute paths, which say nothing on another machine."""
    checkpoint = torch.load(path, weights_only=True)
    for state in checkpoint["callbacks"].values():
        state.update({key: Path(state[key]).name for key in ("dirpath", "best_model_path") if key in state})
    torch.save(checkpoint, path)


def _run_the_command(scratch):
    program = [sys.executable, "-m", "lightning_persample"]

    subprocess.run([*program, *COMMAND, "hydra.run.dir=run"], cwd=scratch, check=True)
    with subprocess.Popen(
        [*program, *COMMAND, "hydra.run.dir=killed", "trainer.max_epochs=30"], cwd=scratch
    ) as process:
        while not Path(scratch, "killed/checkpoints/last.ckpt").exists():
            time.sleep(0.05)
        process.kill()
    swept = ["privacy.target_epsilon=1,2", "hydra.sweep.dir=sweep"]
    unsaved = ["~callbacks.checkpoint", "+trainer.enable_checkpointing=false"]
    subprocess.run([*program, "-m", *COMMAND, *swept, *unsaved], cwd=scratch, check=True)


if __name__ == "__main__":
    record(Path(__file__).with_name(sys.argv[1]))
