"""One test for each private name of Lightning in plugin/_lightning.py, so that a new release fails here first."""

import inspect
from contextlib import ExitStack

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torchmetrics import MeanMetric

from lightning_persample._patch import patch_method
from lightning_persample.plugin import _lightning, _patches
from tests.plugin.parts import Net, loader, rows, trainer


class During(L.Callback):
    """Enters ``context(trainer)`` in setup, and notes ``read(trainer)`` at each training batch's end."""

    def __init__(self, read=lambda trainer: None, context=lambda trainer: ExitStack()):
        self.read, self.context, self.seen, self.stack = read, context, [], ExitStack()

    def setup(self, trainer, pl_module, stage):
        self.stack.enter_context(self.context(trainer))

    def on_train_batch_end(self, trainer, *_):
        self.seen.append(self.read(trainer))


class Sizes(Net):
    def training_step(self, batch):
        self.train_size = len(batch[0])
        return self.loss(batch)

    def validation_step(self, batch):
        self.size = len(batch[0])

    test_step = predict_step = validation_step


@pytest.mark.parametrize("stage", ["train", "fit", "validate", "test", "predict"])
def test_intercept_loaders(stage):
    def replace(request):
        return loader(request().dataset, batch_size=6)

    model, run = Sizes(), trainer(During(context=lambda trainer: _patches.intercept_loaders(trainer, stage, replace)))
    if stage in ("train", "fit"):
        run.fit(model, loader(), loader())
    else:
        getattr(run, stage)(model, loader())
    assert (model.train_size if stage == "train" else model.size) == 6


def test_passed_train_loader():
    data, model = loader(), Net()
    model.train_dataloader = loader
    for passed in data, None:
        trainer(during := During(_lightning.passed_train_loader)).fit(model, passed)
        assert during.seen == [passed]


def test_running_hook():
    model, seen = Net(), []
    model.configure_callbacks = lambda: seen.append(_lightning.running_hook(model))
    trainer().fit(model, loader())
    assert (seen, _lightning.running_hook(model)) == (["configure_callbacks"], None)


def test_injected_samplers():
    run = trainer(devices=2)
    assert _lightning.injects_samplers(run) and not _lightning.injects_samplers(trainer())
    assert not _lightning.injects_samplers(trainer(devices=2, use_distributed_sampler=False))
    with _patches.without_injected_samplers(run):
        assert not _lightning.injects_samplers(run)


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (_lightning.batches_begun, [1, 2, 3, 1, 2, 3]),
        (_lightning.is_accumulating, [True, False, False, True, False, False]),
        (_lightning.logging_step, [0, 0, 1, 2, 2, 3]),
    ],
)
def test_progress(read, expected):
    trainer(during := During(read), max_epochs=2, accumulate_grad_batches=2).fit(Net(), loader())
    assert during.seen == expected


@pytest.mark.parametrize("max_epochs", [None, 1000, 2])
def test_max_epochs_was_set(max_epochs):
    def read(trainer):
        trainer.should_stop = True
        return _lightning.max_epochs_was_set(trainer)

    trainer(during := During(read), max_epochs=max_epochs).fit(Net(), loader())
    assert during.seen == [max_epochs is not None]


def test_to_device():
    model = Net()
    model.on_before_batch_transfer = lambda batch, index: [batch[0] + 1, batch[1]]
    model.on_after_batch_transfer = lambda batch, index: [batch[0] * 2, batch[1]]
    during = During(lambda trainer: _lightning.to_device(trainer, [torch.ones(1), None]))
    trainer(during, precision="64-true").fit(model, loader())
    torch.testing.assert_close(during.seen[0][0], torch.tensor([4.0], dtype=torch.float64))


class Logging(Net):
    def training_step(self, batch):
        self.log("value", 1.0, prog_bar=True)
        return self.loss(batch)


def test_take_over_training_logs():
    def store(original, hook, name, value, **options):
        original(hook, f"{hook}/{name}", 2 * value, **options)

    run = trainer(During(context=lambda trainer: _patches.take_over_training_logs(trainer, store)))
    run.fit(Logging(), loader())
    assert run.callback_metrics == {"training_step/value": 2}


def test_forget_step_logs():
    run = trainer(During(_lightning.forget_step_logs))
    run.fit(Logging(), loader(rows(4)))
    assert "value" not in run.progress_bar_metrics


def test_drop_loader_states():
    data, run = loader(), trainer()
    data.state_dict, data.load_state_dict = lambda: {"position": 1}, print
    run.fit(Net(), data)
    run.save_checkpoint("one.ckpt")
    checkpoint = torch.load("one.ckpt", weights_only=True)
    assert "position" in str(checkpoint["loops"])
    _lightning.drop_loader_states(checkpoint)
    assert "position" not in str(checkpoint["loops"])


def test_complete_saved_batch():
    run = trainer(During(lambda trainer: trainer.save_checkpoint(f"{trainer.global_step}.ckpt")), max_epochs=1)
    run.fit(Net(), loader())
    checkpoint = torch.load("1.ckpt", weights_only=True)
    _lightning.complete_saved_batch(run, checkpoint)
    torch.save(checkpoint, "completed.ckpt")
    during = During(lambda trainer: trainer.global_step)
    trainer(during, max_epochs=1).fit(Net(), loader(), ckpt_path="completed.ckpt")
    assert during.seen == [2, 3]


def test_metric_caches():
    metric = MeanMetric()
    metric(1.0), metric(3.0)
    assert _lightning.step_value(metric) == 3
    _lightning.set_step_value(metric, 5)
    assert _lightning.step_value(metric) == 5 and metric.compute() == 2
    metric.weight *= 2
    _lightning.forget_computed(metric)
    assert metric.compute() == 1


def test_fabric_wrappers():
    fabric, data = L.Fabric(accelerator="cpu", precision="bf16-mixed"), loader()
    assert _lightning.inside_fabric_loader(fabric.setup_dataloaders(data)).dataset is data.dataset
    model = fabric.setup_module(torch.nn.Linear(2, 1))
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):
        model(torch.ones(2)).backward()
    with patch_method(*_lightning.FABRIC_BACKWARD_CHECK, lambda _, output: output):
        model(torch.ones(2)).backward()
    assert model.bias.grad == 1


def test_launchers():
    forking = trainer(devices=2, strategy=DDPStrategy(start_method="fork"))
    popening = trainer(devices=2)
    assert (_lightning.start_method(forking.strategy), _lightning.start_method(popening.strategy)) == ("fork", None)
    assert _lightning.child_processes(popening.strategy) is popening.strategy.launcher.procs
    assert _lightning.worker_processes(forking.strategy) == forking.strategy.launcher.procs
    _patches.add_to_worker_results(forking.strategy, "ours", lambda: 5)
    assert forking.strategy.launcher.get_extra_results(forking)["ours"] == 5


def test_every_checkpoint_is_made_by_the_connector():
    fitted = trainer()
    fitted.fit(Net(), loader())
    _patches.take_over_checkpoints(fitted, lambda _, dump, *args: dump(*args) | {"ours": 5})
    fitted.save_checkpoint("weights.ckpt", weights_only=True)
    assert torch.load("weights.ckpt", weights_only=True)["ours"] == 5


def test_the_launcher_hands_over_its_trainer_once(monkeypatch):
    seen, (kind, name) = [], _lightning.RESULTS_OF_RANKS
    assert list(inspect.signature(getattr(kind, name)).parameters) == ["self", "worker_output", "trainer"]
    monkeypatch.setattr(kind, name, lambda _, results, fitted: seen.append(results))
    _patches.before_results_are_applied(seen.append)
    launcher = trainer(strategy=DDPStrategy(start_method="fork")).strategy.launcher
    for results in 1, 2:
        getattr(launcher, name)(results, "the Trainer")
    assert seen == ["the Trainer", 1, 2]
