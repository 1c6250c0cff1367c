"""What the engine raises."""


class SamplesMixError(RuntimeError):
    """The samples of a batch affect each other, so the batch does not hold their own gradients."""


class Unsupported(Exception):
    """The graph method cannot give these gradients. It never reaches the user, who gets its two sentences."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy


class Mismatch(Unsupported):
    """The graph method ran, and its numbers differ from the loop's."""


class Mixing(Unsupported):
    """The samples affect each other."""


class Unheld(Unsupported):
    """The batch and its samples alone could not be given the same random draws."""


class Unplanned(Exception):
    """The graph holds something that no probe has seen yet."""
