"""The settings that decide how fast a private step runs, and leave its guarantee alone."""

from dataclasses import dataclass

from lightning_persample.gradients._runner import check_method
from lightning_persample.privacy._settings import check_count


@dataclass
class Execution:
    """`DifferentialPrivacy` explains each."""

    method: str
    micro_batch_size: int | None
    compile: bool | None

    def __post_init__(self) -> None:
        check_method(self.method)
        if self.micro_batch_size is not None:
            self.micro_batch_size = check_count("micro_batch_size", self.micro_batch_size)
        if self.compile is not None and not isinstance(self.compile, bool):
            raise TypeError(f"compile must be True, False or None, found {self.compile!r}.")
