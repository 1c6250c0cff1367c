"""The callback beside other Trainers and other callbacks: no step without it, and no ledger lost."""

import copy
import gc
import pickle
import weakref
from contextlib import suppress

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_persample import DifferentialPrivacy, PrivacyError
from tests.plugin.parts import Net, bags, by_hand, loader, noiseless, private, rows, trainer, weights


class Evaluated(Net):
    def test_step(self, batch):
        self.log("loss", self.loss(batch))

    validation_step = test_step


@pytest.mark.parametrize("other_run", ["test", "validate", "failure", "fit"])
def test_another_trainers_run_leaves_a_fit_private(other_run):
    def run(fit, model, *_):
        other, twin = trainer(dp), copy.deepcopy(model)
        if other_run == "fit":
            with pytest.raises(PrivacyError, match="another Trainer's fit"):
                other.fit(twin, loader())
        elif other_run == "failure":
            with pytest.raises(ValueError, match="unpack"):
                other.test(twin, loader([(1, 2, 3)]))
        else:
            getattr(other, other_run)(twin, loader(bags()), verbose=False)

    model, data = Evaluated(), rows()
    dp, expected = noiseless(data), by_hand(model, data, 0.5, steps=3)
    trainer(dp, LambdaCallback(on_train_batch_end=run), max_steps=3).fit(model, loader(data))
    torch.testing.assert_close(weights(model), expected)
    assert dp.steps == 3


@pytest.mark.parametrize("strategy", ["auto", "per_sample"])
@pytest.mark.parametrize("method", ["validate", "test"])
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_epoch_end"])
def test_no_step_follows_a_hook_that_evaluates_with_the_fits_own_trainer(hook, method, strategy):
    def run(fit, model, *_):
        if fit.global_step == 1:
            getattr(fit, method)(model, loader(), verbose=False)
            fit.state.fn, fit.training = "fit", True

    model, data = Evaluated(), rows()
    dp, expected = noiseless(data), by_hand(model, data, 0.5)
    fit = trainer(dp, LambdaCallback(**{hook: run}), max_steps=3, strategy=strategy, limit_val_batches=1)
    # The inner run makes Lightning forget a loader that was passed to fit.
    model.train_dataloader = lambda: loader(data)
    with pytest.raises(PrivacyError, match="another Trainer, on a copy"):
        fit.fit(model)
    torch.testing.assert_close(weights(model), expected)
    assert dp.steps == 1


class NoSetUp(DifferentialPrivacy):
    def setup(self, trainer, pl_module, stage):
        pass


@pytest.mark.parametrize("hook", [None, "on_fit_start", "on_train_epoch_start"])
def test_a_callback_that_missed_its_setup_refuses_to_train(hook):
    model = Net()
    before = weights(model)
    if hook is None:
        callback = NoSetUp(delta=1e-5, max_grad_norm=1.0, noise_multiplier=1.0)
    else:
        callback = LambdaCallback(**{hook: lambda fit, _: fit.callbacks.append(private())})
    with pytest.raises(PrivacyError, match="not attached"):
        trainer(callback).fit(model, loader())
    assert torch.equal(weights(model), before)


def test_a_fit_whose_end_the_callback_never_saw_does_not_block_the_next():
    def fail(*_):
        raise KeyError

    dp = private()
    with suppress(KeyError):
        trainer(LambdaCallback(on_train_batch_end=fail, on_exception=fail), dp).fit(Net(), loader())
    trainer(dp).fit(Net(), loader())
    assert dp.steps == 2


class Configuring(Evaluated):
    def configure_callbacks(self):
        return private()


def spent(fit):
    (dp,) = (callback for callback in fit.callbacks if isinstance(callback, DifferentialPrivacy))
    return dp.steps


@pytest.mark.slow
def test_callbacks_that_a_module_makes_share_one_ledger():
    model, fit = Configuring(), trainer(max_epochs=1)
    fit.fit(model, loader())
    fit.test(model, loader(), verbose=False)
    fit.save_checkpoint("tested.ckpt")
    assert torch.load("tested.ckpt", weights_only=True)["callbacks"]["DifferentialPrivacy"]["ledger"]["steps"] == 3
    fit.fit_loop.max_epochs = 2
    fit.fit(model, loader())
    assert spent(fit) == 6
    (again := trainer()).fit(model, loader())
    (unrelated := trainer()).fit(Configuring(), loader())
    assert (spent(again), spent(unrelated)) == (7, 1)

    assert b"lightning_persample" not in pickle.dumps(model)
    alive = weakref.ref(model)
    del model, fit, again
    gc.collect()
    assert alive() is None


@pytest.mark.slow
def test_a_new_callback_goes_on_in_the_same_trainer_and_starts_afresh_in_another():
    model, fit = Net(), trainer(private(), max_epochs=1)
    model.configure_callbacks = LambdaCallback
    fit.fit(model, loader())
    fit.callbacks, fit.fit_loop.max_epochs = [private()], 2
    fit.fit(model, loader())
    (other := trainer(private())).fit(model, loader())
    assert (spent(fit), spent(other)) == (6, 1)


@pytest.mark.parametrize("options", [{}, {"max_time": "00:01:00:00"}, {"accumulate_grad_batches": 2}])
def test_total_steps_alone_ends_the_fit(options):
    dp = private(target_epsilon=3.0, total_steps=5)
    (fit := trainer(dp, max_steps=-1, **options)).fit(Net(), loader())
    assert dp.steps == fit.global_step == 5 and 2.95 < dp.epsilon <= 3
