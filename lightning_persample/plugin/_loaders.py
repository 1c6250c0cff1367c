"""Checking each new pair of training and validation loaders against the ledger, and against each other."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_persample.data._overlap import overlap
from lightning_persample.model._generators import GeneratorStates
from lightning_persample.privacy._errors import refuse
from lightning_persample.privacy._poisson_loader import PoissonLoader
from lightning_persample.privacy._state import PrivacyState

_VALIDATION = (
    "Validation metrics have no noise, and checkpoints and early stopping follow them, so they would give away "
    "training data. Validate on other people's data: split by person before the fit, or pass no validation loader."
)


class LoaderChecks:
    """Call ``check`` before each batch and each validation. It does nothing until Lightning has loaded new data."""

    def __init__(self, trainer: Trainer, state: PrivacyState) -> None:
        self._trainer, self._state = trainer, state
        self._checked: tuple[Any, Any] = None, None

    def check(self, training: PoissonLoader) -> None:
        validation = self._trainer.val_dataloaders if self._trainer.enable_validation else None
        if self._checked[0] is training and self._checked[1] is validation:
            return
        self._state.use_groups(training.groups)
        loaders = [] if validation is None else CombinedLoader(validation).flattened
        with GeneratorStates().put_back():  # Reading the items may augment them.
            for number, loader in enumerate(loaders):
                if shared := overlap(training.loader, loader, self._state.settings.group_by, training.groups):
                    refuse([f"Validation loader {number} is not held out: {shared}. {_VALIDATION}"])
        self._checked = training, validation
