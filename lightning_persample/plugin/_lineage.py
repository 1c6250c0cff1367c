"""Handing the ledger to a callback that takes another's place, as ``configure_callbacks`` makes one for each run."""

from weakref import WeakKeyDictionary

from lightning.pytorch import LightningModule, Trainer

from lightning_persample.plugin import _lightning
from lightning_persample.privacy._state import PrivacyState

# Kept beside the Trainers and modules and not on them, so that their copies and pickles hold nothing of ours.
_of_trainers: "WeakKeyDictionary[Trainer, list[PrivacyState]]" = WeakKeyDictionary()
_of_modules: "WeakKeyDictionary[LightningModule, list[PrivacyState]]" = WeakKeyDictionary()


def a_known_module_is_configuring() -> bool:
    """Whether a module that has run with a ledger is inside its ``configure_callbacks``."""
    return any(_lightning.running_hook(module) == "configure_callbacks" for module in list(_of_modules))


def inherit_ledger(state: PrivacyState, trainer: Trainer, *, made_by_module: bool) -> None:
    """Go on from what the Trainer's last callback spent, and from the module's last one if the module made this one."""
    _succeed(state, _of_trainers.setdefault(trainer, []), inherits=True)
    _succeed(state, _of_modules.setdefault(trainer.lightning_module, []), inherits=made_by_module)


def _succeed(state: PrivacyState, latest: list[PrivacyState], *, inherits: bool) -> None:
    others = [other for other in latest if other is not state]
    for other in others:
        if inherits and other.budget.spent_more_than(state.budget):
            state.load_state_dict(other.state_dict())
    # A hook may have started this run in the middle of a fit, which will spend more.
    latest[:] = [state, *(other for other in others if other.in_a_fit)]
