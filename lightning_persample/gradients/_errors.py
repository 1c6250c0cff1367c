"""What the engine raises."""

from typing import Any


class SamplesMixError(RuntimeError):
    """The samples of a batch affect each other, so the batch does not hold their own gradients."""


class MethodError(RuntimeError):
    """The method that was asked for cannot give these gradients."""


class Unsupported(Exception):
    """The graph method cannot give these gradients. It never reaches the user, who gets its two sentences."""

    compared = False  # Whether the graph method's numbers were seen to differ from the loop's.

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy


class Mismatch(Unsupported):
    """The graph method ran, and its numbers differ from the loop's."""

    compared = True


class Mixing(Unsupported):
    """The samples affect each other."""


class SeesPadding(Unsupported):
    """Padding changes a sample's gradient, so only samples of equal length can share a batch."""


class WrongAlone(Unsupported):
    """Torch's backward pass is wrong for a batch of one. Two copies of a sample give `copies` times its own loss."""

    def __init__(self, copies: int) -> None:
        super().__init__(
            "a kernel's backward pass is wrong for a batch of one, as finite differences show, so the graph method "
            "cannot be checked, and each sample runs as a batch of two copies",
            "Try another version of torch, or make the input of each layer contiguous.",
        )
        self.copies = copies


class FunctionOfSums(Unsupported):
    """The loss is not linear in its sums over the batch. `sums` are those that can be taken sample by sample."""

    def __init__(self, where: str, sums: dict[Any, Any]) -> None:
        super().__init__(
            f"the loss is a function of sums over the batch ({where}), as when it divides by the batch's count of "
            "tokens, and they cannot be taken sample by sample",
            "Compute one loss for each sample, and return their mean.",
        )
        self.where = where
        self.sums = sums


class Unheld(Unsupported):
    """The batch and its samples alone could not be given the same random draws."""


class Unplanned(Exception):
    """The graph holds something that no probe has seen yet."""
