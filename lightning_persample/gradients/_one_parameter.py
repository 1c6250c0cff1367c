"""Taking a micro-batch's weighted sum for one parameter at a time, where there is no room for all."""

import copy

from torch import Tensor

from lightning_persample.gradients.forms._micro_batch import LoopGradient, MicroBatchGradients


def add_one(gradients: MicroBatchGradients, name: str, total: Tensor, weights: Tensor) -> None:
    """What `gradients.add_to` would add to the total of `name`."""
    part = copy.copy(gradients)
    part.forms, part._groups = {name: gradients.forms[name]}, None
    if isinstance(part, LoopGradient):
        part._gradients = {name: part._gradients[name]}
    part.add_to({name: total}, weights)
