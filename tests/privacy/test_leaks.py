"""What a run leaves on disk holds no key, no drawn size and no un-noised statistic."""

import base64
import pickle
import re
from pathlib import Path
from pprint import pformat
from types import SimpleNamespace

import pytest
import torch
import wandb
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, WandbLogger

from lightning_persample.distributed._sum import FlatSum
from lightning_persample.privacy import _random
from lightning_persample.privacy.reporting import _journal
from lightning_persample.tracking._history import HistoryLogger
from tests.privacy.training import Module, fit, mlp, private, regression
from tests.tracking.offline import read_run

pytestmark = pytest.mark.filterwarnings("ignore:seed=")

SEED = 0x9E3779B97F4A7C15F39CC0605CEDC835


def run(folder, items, **settings):
    dp = private(clipping="adaptive", **settings)
    quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, disable_git=True, console="off")
    Path(folder).mkdir()
    loggers = [
        WandbLogger(save_dir=Path(folder).resolve(), offline=True, settings=quiet),
        CSVLogger(folder),
        HistoryLogger(folder),
    ]
    saving = ModelCheckpoint(folder, filename="last")
    try:
        options = {"logger": loggers, "log_every_n_steps": 1, "enable_checkpointing": True}
        fit(Module(mlp()), items, dp, 4, batch_size=50, callbacks=[saving], **options)
    finally:
        wandb.finish()
    return dp


@pytest.mark.parametrize("seed", [None, SEED])
def test_no_key_or_seed_is_stored(seed, monkeypatch):
    keys, stream = [SEED.to_bytes(16, "little"), SEED.to_bytes(16, "big")], _random.Stream
    monkeypatch.setattr(_random, "Stream", lambda key: keys.append(key) or stream(key))
    dp = run("run", regression(200), seed=seed)
    assert len(keys) > 12

    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert {".ckpt", ".wandb", ".csv", ".jsonl"} <= {path.suffix for path in files}
    stored = b"".join(path.read_bytes() for path in files) + repr(dp.report()).encode()
    stored += pickle.dumps(dp) if seed is None else b""
    for key in keys:
        for spelling in key, key.hex().encode(), base64.b64encode(key), key.decode("latin1").encode():
            assert spelling not in stored
    assert str(SEED).encode() not in stored


@pytest.mark.slow
def test_the_draws_reach_the_files_only_through_the_noisy_sums(monkeypatch):
    """With the released sums held equal, two runs on other data and other draws must store the same things."""

    def reduce_to_fixed_sums(total):
        for flat in total.flats:
            flat.copy_(torch.rand(len(flat), generator=torch.Generator().manual_seed(0)))

    def stored(folder):
        logged, checkpoint = read_run(folder), torch.load(f"{folder}/last.ckpt", weights_only=True)
        rows = [{key: value for key, value in row.items() if key[0] != "_"} for row in [*logged.rows, logged.summary]]
        texts = [next(Path(folder).rglob(name)).read_text() for name in ("metrics.csv", "history.jsonl")]
        assert "grad_norm/histogram" in logged.keys
        return re.sub(f"/{folder}\\b", "", pformat([rows, logged.config, checkpoint, texts]))

    monkeypatch.setattr(FlatSum, "distribute", reduce_to_fixed_sums)
    monkeypatch.setattr(_journal, "secrets", SimpleNamespace(token_hex=lambda size: "0"))  # a file's random name
    items = regression(200)
    run("first", items)
    run("second", [(x * 3, y * (torch.nan if index % 9 == 5 else 1)) for index, (x, y) in enumerate(items)])
    assert stored("first") == stored("second")
