"""What the user should know about a loss. Each thing is said once."""

import warnings
from typing import Any

import torch

from lightning_persample.gradients._caller import Caller
from lightning_persample.gradients._errors import MethodError, Obstacle, SamplesMixError
from lightning_persample.gradients._mixing import NOTHING_ALONE, interaction, learns_only_from_batches
from lightning_persample.gradients.recording._tape import Tape
from lightning_persample.model._index import ModelIndex

_MOST_LOOKS = 4
_MEAN_LOSSES = (torch.ops.aten.nll_loss_forward.default, torch.ops.aten.nll_loss2d_forward.default)
_OFFER = 'Or pass method="loop", which runs each sample alone, and so trains without that interaction.'


class Remarks:
    """`method` is the one that was asked for. With `grouped`, the rows of a unit still meet each other."""

    def __init__(self, method: str, *, grouped: bool) -> None:
        self._method, self._grouped = method, grouped
        self._said: set[str] = set()
        self._outlines: set[int] = set()
        self.obstacle: Obstacle | None = None
        """The latest reason why a unit took the loop."""

    def say(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(message, stacklevel=2)

    def of_obstacle(self, obstacle: Obstacle) -> None:
        if self._method == "graph":
            raise MethodError(
                f'method="graph" cannot be used: {obstacle.cause}. {obstacle.remedy} Or pass method="auto" or "loop".'
            )
        self.obstacle = obstacle
        self.say(
            "loop",
            f"Using the slower loop method, one {'group' if self._grouped else 'sample'} at a time, because "
            f"{obstacle.cause}. To restore the graph method: {obstacle.remedy}",
        )

    def of_padding(self) -> None:
        self.say(
            "padding",
            "Per-sample gradients are taken with no padding, because padding changes a sample's gradient. Validation "
            "and prediction are still padded, so a model that is trained on these gradients can score far worse than "
            "it deserves. Mask the padding in pooling, attention and the loss.",
        )

    def of_model(self, caller: Caller) -> None:
        index = ModelIndex.of(caller.objective.model)
        if not caller.private and "compiled" not in self._said and index.compiled:
            self.say(
                "compiled",
                "The model is under torch.compile. Outside private training, its per-sample gradients are taken "
                "uncompiled.",
            )
        if caller.shares and index.batch_norms:
            self.say(
                "shares",
                f"BatchNorm in training mode ('{index.batch_norms[0]}') couples the samples, so each gradient is "
                "that sample's share of the batch's gradient, not the gradient that it would have alone.",
            )

    def of_tape(self, tape: Tape) -> None:
        for call in tape.calls if "class weights" not in self._said else ():
            weighted_mean = call.op in _MEAN_LOSSES and call.args[2] is not None and call.args[3] == 1
            if weighted_mean and torch.Size(tape.layouts[call.args[1].number].shape).numel() == 1:
                self.say(
                    "class weights",
                    "The class weights of this mean loss have no effect: on one sample, a weighted mean divides by "
                    'the very weight that it multiplied by. Use reduction="none", and take the plain mean of that. '
                    "Clipping removes such a weight too, so in private training draw rare classes more often, with a "
                    "WeightedRandomSampler.",
                )

    def of_loss(self, caller: Caller, outline: int, example: Any, most: int) -> None:
        """Look for samples that affect each other, in the first few losses whose operators differ."""
        if outline in self._outlines or len(self._outlines) >= _MOST_LOOKS:
            return
        coupled = self._grouped or ModelIndex.of(caller.objective.model).batch_norms
        found = None if coupled or self._method == "loop" else interaction(caller, example, most)
        suspect = caller.private and not coupled and (found or self._method == "loop")
        if suspect and learns_only_from_batches(caller, example, most):
            raise SamplesMixError(NOTHING_ALONE)
        if found is not None and found.by_design:
            cause = f"the samples of a batch affect each other ({found.where}), as with mixup or in-batch negatives"
            if caller.private or self._method == "graph":
                raise SamplesMixError(
                    f"Per-sample gradients cannot be taken from this batch: {cause}. Mix within one item of the "
                    f"dataset, or make one item of each group of negatives. {_OFFER}"
                )
            self.say("mixing", f"Each sample gets the gradient that it has alone, although {cause}.")
        elif found is not None:
            self.say(
                "sums",
                f"The loss is a function of sums over the batch ({found.where}), as when it divides by the "
                "batch's count of tokens. Each sample is trained on the value that it has alone, which weighs the "
                "samples otherwise than a batch does. To train alike with and without per-sample gradients, "
                "compute one loss for each sample, and return their mean.",
            )
        self._outlines.add(outline)
