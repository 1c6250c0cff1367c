"""What a checkpoint's report counts beyond its own steps, and what a checkpoint leaves out."""

import shutil
import struct
from argparse import Namespace
from pathlib import Path

import fsspec
import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import TensorDataset

from lightning_persample import PrivacyError, PrivacyReport, plan_privacy
from tests.plugin.parts import Net, loader, private, rows, trainer

SECRET = 7777.0


class Killed(BaseException):
    pass


class Worsening(Net):
    """Its first epoch is its best. It can stop as a kill would, with no hook at the fit's end."""

    def __init__(self, killed_at=None):
        super().__init__()
        self.killed_at = killed_at

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == self.killed_at:
            raise Killed

    def validation_step(self, batch):
        self.log("error", float(self.current_epoch))


def fit(*savers, killed_at=None, resume=None, **options):
    """Three epochs of three steps."""
    dp = private(**options)
    fitted = trainer(dp, *savers, max_epochs=3, enable_checkpointing=True, num_sanity_val_steps=0)
    try:
        fitted.fit(Worsening(killed_at), loader(), loader(rows(4, seed=1)), ckpt_path=resume)
    except Killed:
        assert dp.steps == killed_at
    return dp


@pytest.mark.parametrize("options", [{}, {"save_weights_only": True}, {"save_top_k": -1}, {"dirpath": "memory://best"}])
def test_the_best_checkpoint_counts_the_steps_it_was_chosen_from_wherever_it_goes(options):
    best = ModelCheckpoint(**{"dirpath": "best", "monitor": "error"} | options)
    dp = fit(best, ModelCheckpoint("every", "{step}", save_top_k=-1))
    with fsspec.open(best.best_model_path) as file:
        Path("released.ckpt").write_bytes(file.read())
    report = PrivacyReport.load("released.ckpt")
    assert (report.epsilon, report.steps, report.weights_step) == (dp.epsilon, 9, 3)
    assert "from step 3" in report.markdown() and private(continues="released.ckpt").steps == 9
    unchosen = PrivacyReport.load("every/step=3.ckpt")
    assert (unchosen.steps, unchosen.weights_step, unchosen.weights_hash) == (3, None, report.weights_hash)


def test_the_best_checkpoint_of_a_killed_fit_counts_them_too():
    dp = fit(best := ModelCheckpoint("best", monitor="error"), killed_at=7)
    report = PrivacyReport.load(best.best_model_path)
    assert (report.epsilon, report.weights_step) == (dp.epsilon, 3)
    assert fit(resume=best.best_model_path).steps == 7 + 6


@pytest.mark.parametrize("bands", [1, 2])
def test_steps_lost_to_kills_are_on_record_in_every_later_checkpoint(bands):
    fit(ModelCheckpoint("first", "last"), killed_at=5, bands=bands)
    (journal,) = Path("first").glob(".privacy-*")
    journal.write_text(journal.read_text() + "[6, 0.33")  # A kill can cut a line short.
    fit(ModelCheckpoint("second", "last"), killed_at=4, resume="first/last.ckpt", bands=bands)
    dp = fit(ModelCheckpoint("third", "last"), resume="first/last.ckpt", bands=bands)
    shutil.copy("third/last.ckpt", "released.ckpt")
    for report in dp.report(), PrivacyReport.load("released.ckpt"):
        assert report.steps == 9 and [entry[2] for entry in report.discarded_entries] in ([2, 1], [3])
        assert report.total_epsilon > report.epsilon and "logs of 3 steps that were lost" in report.markdown()
    if bands == 1:
        twelve = plan_privacy(dataset_size=12, expected_batch_size=4, delta=1e-5, steps=12, noise_multiplier=1)
        assert report.total_epsilon == pytest.approx(twelve.epsilon, rel=1e-3)


def test_a_flipped_bit_is_refused_however_the_checkpoint_is_read():
    fit(ModelCheckpoint(".", "good"), noise_multiplier=1.25)
    data = bytearray(Path("good.ckpt").read_bytes())
    data[data.index(struct.pack(">d", 1.25), data.index(b"entries")) + 1] ^= 8
    Path("bad.ckpt").write_bytes(data)
    state = torch.load("bad.ckpt", weights_only=True)["callbacks"]["DifferentialPrivacy"]
    readers = [PrivacyReport.load, lambda path: private(continues=path), lambda path: fit(resume=path)]
    for read in *readers, lambda _: private().load_state_dict(state):
        with pytest.raises(PrivacyError, match="damaged"):
            read("bad.ckpt")


class Data(L.LightningDataModule):
    def __init__(self, table, batch_size=4, splits=(0.8, 0.2)):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader(rows(40))


class Keeping(Net):
    def __init__(self, table, class_weights):
        super().__init__()
        self.save_hyperparameters()


TABLE = torch.full((40, 2), SECRET, dtype=torch.float64)
FORMS = {
    "tensor": TABLE,
    "array": TABLE.numpy(),
    "dataset": TensorDataset(TABLE[:2].clone()),
    "texts": [f"{SECRET} {row}" for row in range(40)],
    "nested": {"train": Namespace(x=TABLE.tolist())},
    "by_id": dict.fromkeys(range(40), SECRET),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_among_the_hyperparameters_reaches_no_checkpoint_and_no_logger(form):
    model, data = Keeping(FORMS[form], [1.0] * 36), Data(FORMS[form])
    fitted = trainer(private(), logger=CSVLogger("logs", "", ""))
    fitted.fit(model, data)
    with pytest.warns(UserWarning, match=r"ignore=\['table'\]"):
        fitted.save_checkpoint("run.ckpt")
    written = Path("run.ckpt").read_bytes() + (logged := Path("logs/hparams.yaml").read_bytes())
    assert not any(mark in written for mark in (b"7777.0", struct.pack("<d", SECRET), struct.pack(">d", SECRET)))
    assert b"batch_size: 4" in logged and b"splits" in logged and b"table" not in logged
    assert Keeping.load_from_checkpoint("run.ckpt", table=None).hparams.class_weights == [1.0] * 36
    assert "table" in data.hparams and "table" in model.hparams_initial
