"""The guarantee of a private run, as a record that can be stored, read back and put into words."""

from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from lightning_persample.privacy._settings import check_fraction, check_number
from lightning_persample.privacy.accounting._entry import Entry
from lightning_persample.privacy.accounting._ledger import Ledger
from lightning_persample.privacy.reporting._page import page
from lightning_persample.privacy.reporting._paragraph import paragraph
from lightning_persample.privacy.reporting._phases import Phase

NOT_COVERED = (
    "values that the training code itself prints, logs or stores, other than this library's noisy means",
    "validation and test metrics",
    "timing",
    "errors and warnings",
    'statistics logged with statistics="exact"',
    "other runs on the same data (such as tuning)",
    "what a batch's make-up does to the rounding of the model's own kernels",
)
_LARGEST_GROUP = 10_000


@dataclass(frozen=True, kw_only=True)
class PrivacyReport:
    """The guarantee for every step so far. `str(report)` is a paragraph for a paper, and `markdown()` a page to sign.

    Attributes:
        entries: The ledger, as `(sample_rate, noise_multiplier, steps)`. An entry with correlated noise has its
            number of bands as a fourth item.
        bands: The latest number of bands.
        phases: The entries, cut wherever the clipping changed, each with its `clipping` and `max_grad_norm`.
        noise_multiplier: The latest, or `None` if unknown. So are `sample_rate`, `dataset_size`, `max_grad_norm`,
            `clipping` and `method`.
        accountant: Which of dp-accounting's bounds `epsilon` is.
        unit: What is protected.
        grouped: Whether the unit is a group of rows. `dataset_size` then counts groups.
        weighted: Whether a `WeightedRandomSampler` gave the units different rates. Each rate here is the largest.
        isolation: How samples were kept apart. `"traced"`: training code ran only on made-up samples, and real ones
            met the recorded operators. `"loop"`: some step ran its samples one at a time. Like `method` and
            `graph_steps`, it describes each step's fixed made-up sample, so it does not depend on the data.
        earlier_engine: Whether some steps come from a release that ran training code on real batches and checked it
            afterwards. Only such steps can give `isolation="checked"`, `compared` (the effects that were looked for
            by comparing values) or `unverified_steps` (those that a later check put in doubt).
        raw_logs: The keys that were seen to reach a logger without noise.
        raw_state: The keys that were seen to reach a checkpoint without noise: a persistent metric, a module's extra
            state, what its `on_save_checkpoint` adds, and a data module's state. Other callbacks' state is not seen.
        starting_epsilon: What the starting weights are known to have spent in other runs, whose ledger is
            `starting_entries`. It is not part of `epsilon`.
        total_epsilon: The epsilon with the `discarded_entries`: steps that were released and then lost, as a resume
            went back to an earlier checkpoint. The weights do not depend on them, but the logs do.
        weights_step: For weights that a monitor chose, the step that they are from. `steps` and `epsilon` then count
            all the steps that they were chosen from.
        opacus_steps: How many of the first steps come from an Opacus accountant.
        notes: Where the run is part of a study or has won a private search, what releasing it really costs.
        grouping: The numbers of groups and of rows, and a short checksum of which rows belong together.
        weights_hash: The SHA-256 of the weights in the checkpoint, of those that the callback's fit ended with, or of
            those that the model of a `PrivateTraining` has now.
    """

    epsilon: float
    delta: float
    steps: int
    noise_multiplier: float | None
    sample_rate: float | None
    dataset_size: int | None
    max_grad_norm: float | None
    clipping: str | None
    method: str | None
    statistics: str | None
    seeded: bool
    secure_noise: bool
    graph_steps: int
    unverified_steps: int
    entries: tuple[tuple[Any, ...], ...]
    accountant: str
    not_covered: tuple[str, ...] = NOT_COVERED
    bands: int = 1
    unit: str = "item"
    grouped: bool = False
    weighted: bool = False
    isolation: str | None = None
    compared: tuple[str, ...] = ()
    earlier_engine: bool = False
    phases: tuple[Phase, ...] = ()
    raw_logs: tuple[str, ...] = ()
    raw_state: tuple[str, ...] = ()
    starting_entries: tuple[tuple[Any, ...], ...] = ()
    starting_epsilon: float | None = None
    discarded_entries: tuple[tuple[Any, ...], ...] = field(default=(), compare=False)
    total_epsilon: float | None = field(default=None, compare=False)
    weights_step: int | None = None
    opacus_steps: int = 0
    grouping: tuple[Any, ...] | None = None
    notes: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()
    weights_hash: str | None = field(default=None, compare=False)

    @classmethod
    def load(cls, path: str | PathLike[str], *, delta: float | None = None) -> "PrivacyReport":
        """The report of a checkpoint, whole or weights only, or of a run folder. No code in the file is run.

        `path` may also be a sharded checkpoint, a folder that a Hugging Face trainer saved, or a file from `torch.save`
        that holds `private.state_dict()` under any key. A run folder's report counts every step of its job, even if
        that was killed. A file that fails its CRCs is refused.

        `delta` replaces the stored one. A version 1 checkpoint stored none, so it needs this.
        """
        from lightning_persample.privacy.reporting._stored import load_report

        return load_report(path, None if delta is None else check_fraction("delta", delta))

    def epsilon_at(self, delta: float, *, group_size: int = 1) -> float:
        """An upper bound on epsilon at another `delta`, for adding or removing `group_size` units at once.

        A person with up to five rows, where a row is the unit, has `group_size=5`. Epsilon grows faster than the
        number of rows, and more so with bands, so training with `group_by` is usually better.
        """
        limits = f"a whole number from 1 to {_LARGEST_GROUP}"
        size = check_number("group_size", group_size, lambda x: x.is_integer() and 1 <= x <= _LARGEST_GROUP, limits)
        return self._ledger().bound(check_fraction("delta", delta), group_size=int(size)).epsilon

    def markdown(self) -> str:
        """One page for a reader outside machine learning: the guarantee, what it means, and what it assumes."""
        return page(self)

    def __str__(self) -> str:
        return paragraph(self)

    def _ledger(self) -> Ledger:
        return Ledger(Entry(*entry) for entry in self.entries)

    def _starting_ledger(self) -> Ledger:
        return Ledger(Entry(*entry) for entry in self.starting_entries)
