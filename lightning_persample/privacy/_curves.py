"""Private curves: the means of what a training step logs, read from noisy sums at no further cost in privacy."""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_persample.privacy._clipped_sums import MISSING, SIZE_BINS, ZERO, ClippedSums, Range
from lightning_persample.privacy._mechanism import Mechanism
from lightning_persample.privacy._ranges import RangeFinder

_RELATIVE_NOISE = 0.04  # A window is the shortest whose noise is at most this share of its mean.
_LONGEST_WINDOW = 1000
_MOST_NUMBERS = 1 << 20  # that a key's window keeps
_REVISE_EVERY = 4  # Ranges are revised this often, which waits for the device,
_EAGER_STEPS = 12  # and at each `eager_gap` in the first steps of a search.
_LOOSE = 64  # A range this many times larger than the mean starts a new search.
_SIGNIFICANT = 3.0  # deviations

# The columns of a row, which is what one step says about one key. The noisy sum and the exact one follow them.
_LOW, _HIGH, _CENTRE, _PULL, _EXPECTED, _VARIANCE, _DRAW_VARIANCE = range(7)
_ABSENT, _ABSENT_VARIANCE, _STAND_IN, _COUNT, _SUM = range(7, 12)

Groups = Iterable[Collection[Hashable]]


def eager_gap(device: torch.device) -> int:
    """The steps between two reads while a mean is not known yet. On an accelerator each read is a wait."""
    return 1 if device.type == "cpu" else 2


class _Release(NamedTuple):
    """One step's block of `ClippedSums`, which stays on its device until it is first read."""

    block: Tensor
    sums: ClippedSums
    deviation: float
    scale: float
    expected: float
    rate: float

    def by_key(self) -> Iterator[tuple[Hashable, np.ndarray | None, np.ndarray, np.ndarray]]:
        """Each key's row, unless it had no range yet, and its bins and gains for `RangeFinder.observe`."""
        sums, block, column = self.sums, self.block.numpy().astype(float), 0
        noisy, exact = block[: sums.noisy_size] / self.scale, block[sums.noisy_size :]
        all_bins = noisy[sums.columns :].reshape(-1, SIZE_BINS)
        for index, (key, used) in enumerate(sums.ranges.items()):
            columns, weight = slice(column, column := column + used.size), sums.weights[index]
            row = np.zeros(_SUM + 2 * used.size)
            row[_COUNT], row[_SUM + used.size :] = exact[sums.columns + index], exact[columns]
            if not self.deviation:
                yield key, row, all_bins[index], np.zeros(SIZE_BINS)
                continue
            bins, gains = all_bins[index] / self.deviation, used.signals * (weight * self.expected / self.deviation)
            measured = used.signals[ZERO] < 1
            if measured:
                self._fill(row, used, weight, noisy[columns], all_bins[index, MISSING])
            yield key, row if measured else None, bins, gains

    def _fill(self, row: np.ndarray, used: Range, weight: float, clipped: np.ndarray, absent: float) -> None:
        inside, outside = (math.sqrt(1 - used.signals[each] ** 2) for each in (ZERO, MISSING))
        unit, sample = used.radius / (inside * weight), 1 / (used.signals[MISSING] * weight)
        row[_LOW], row[_HIGH] = used.low, used.high
        row[_EXPECTED], row[_VARIANCE] = self.expected, (unit * self.deviation) ** 2
        row[_CENTRE], row[_DRAW_VARIANCE] = used.centre * self.expected, self.expected * (1 - self.rate)
        row[_PULL] = row[_DRAW_VARIANCE] / (row[_DRAW_VARIANCE] + (self.deviation / weight) ** 2)
        row[_ABSENT], row[_ABSENT_VARIANCE] = absent * sample, (sample * self.deviation) ** 2
        # A sample without the value was summed as if it were this near to zero.
        row[_STAND_IN] = row[_ABSENT] * used.centre * (1 - outside / inside)
        row[_SUM : _SUM + used.size] = clipped * unit + row[_CENTRE]


class _Windows:
    """One key's means over its latest step, its latest two, and so on. `rows` has the newest first."""

    def __init__(self, rows: np.ndarray, size: int) -> None:
        self._rows, self._size = rows, size
        self._totals = totals = rows.cumsum(0)
        sums, counts = totals[:, _SUM : _SUM + size], totals[:, _EXPECTED]
        count_variance = np.zeros(len(rows))
        if totals[-1, _ABSENT] > _SIGNIFICANT * math.sqrt(totals[-1, _ABSENT_VARIANCE]):
            sums, counts = sums - totals[:, _STAND_IN, None], counts - totals[:, _ABSENT]
            count_variance = totals[:, _ABSENT_VARIANCE] + totals[:, _DRAW_VARIANCE]
        self.usable = counts > _SIGNIFICANT * np.sqrt(count_variance)
        counts = np.where(self.usable, counts, 1)
        self.means = sums / counts[:, None]
        self.sizes = np.linalg.norm(self.means, axis=1)
        # The draw's real size is private. Dividing by the expected one errs by the mean's distance from the centre.
        distance = np.linalg.norm(sums - totals[:, _CENTRE, None], axis=1) / totals[:, _EXPECTED]
        variance = (
            size * totals[:, _VARIANCE] + distance**2 * totals[:, _DRAW_VARIANCE] + self.sizes**2 * count_variance
        )
        self.noise = np.where(self.usable, np.sqrt(variance) / counts, np.inf)

    def length(self) -> int:
        """The shortest window that is precise enough, or else the one with the least noise."""
        precise = self.noise <= _RELATIVE_NOISE * self.sizes
        return 1 + int(precise.argmax() if precise.any() else self.noise.argmin())

    def mean(self, length: int) -> np.ndarray | None:
        rows = self._rows[:length]
        return (
            self.means[len(rows) - 1].clip(rows[:, _LOW].min(), rows[:, _HIGH].max())
            if self.usable[len(rows) - 1]
            else None
        )


class _Track:
    """All that is known of one key."""

    def __init__(self, size: int, step: int) -> None:
        self.finder = RangeFinder(size)
        self.rows = np.empty((0, _SUM + 2 * size))  # newest first
        self.weight, self.mean, self.pull = 1.0, 0.0, 0.0
        self.last_step = self.searched_at = step
        self._patience = _REVISE_EVERY  # steps between searches

    def range(self) -> Range:
        return self.finder.range(self.weight, self.mean, self.pull)

    def with_rows(self, rows: list[np.ndarray]) -> np.ndarray:
        """Its rows after these later ones. A step without noise has no expected size, and is a window of its own."""
        most = max(min(_LONGEST_WINDOW, _MOST_NUMBERS // self.rows.shape[1]), 1)
        whole = np.vstack([*reversed(rows), self.rows])[:most] if rows else self.rows
        noiseless = np.flatnonzero(whole[:, _EXPECTED] == 0)
        return whole[: max(noiseless[0], 1)] if len(noiseless) else whole

    def revise(self, step: int) -> None:
        finder, searched = self.finder, self.finder.searching
        before = max(map(abs, finder.ends))
        if finder.revise():
            self.rows, self.pull = self.rows[:0], 0.0
        extent = max(map(abs, finder.ends))
        if searched and not finder.searching:  # A search that gained little is not soon repeated.
            self.searched_at, self._patience = step, _REVISE_EVERY if extent < before / 4 else 4 * self._patience
        if not len(self.rows) or not self.rows[0, _EXPECTED]:
            return
        windows = _Windows(self.rows, finder.size)
        most = windows.sizes + _SIGNIFICANT * windows.noise
        if not finder.searching and step - self.searched_at >= self._patience and most.min() < extent / _LOOSE:
            finder.search()
            self.searched_at = step
        # The keys' relative variances add up to the least if each squared weight follows the range over the mean.
        (low, high), recent = finder.ends, min(len(self.rows), 8) - 1
        self.mean, self.pull = windows.means[recent, 0], self.rows[0, _PULL]
        need = (high - low) / 2 / (windows.sizes + windows.noise)[recent]
        self.weight = 1.0 if finder.searching else math.sqrt(min(max(need, 0.5), 8))


class Curves:
    """Noisy per-sample means of logged values, each over a window of recent steps.

    Each step, give `sums` to its `Mechanism`, and `push` what that released. Ranges and windows follow from noisy
    releases alone, so ranks that push the same releases agree, whichever of them read the means.

    Args:
        exact: Also keep the true means, which epsilon does not cover.
    """

    def __init__(self, exact: bool = False) -> None:
        self.exact = exact
        self._tracks: dict[Hashable, _Track] = {}
        self._unread: list[_Release] = []
        self._sums = ClippedSums(exact=exact)
        self._layout: list[tuple[Hashable, int]] = []
        self._step = 0

    def sums(self, layout: Mapping[Hashable, int], device: torch.device) -> ClippedSums:
        """The next step's part of the mechanism. `layout` gives each key's number of elements, in column order."""
        changed = list(layout.items()) != self._layout or device != self._sums.device
        eager = any(t.finder.searching and self._step - t.searched_at <= _EAGER_STEPS for t in self._tracks.values())
        if not (changed or len(self._unread) >= (eager_gap(device) if eager else _REVISE_EVERY)):
            return self._sums
        self._revise()
        for key, size in layout.items():
            if size < 1:
                raise ValueError(f"The value of {key!r} must have one element or more, found {size}.")
            if key not in self._tracks or self._tracks[key].finder.size != size:
                self._tracks[key] = _Track(size, self._step)
        ranges = {key: self._tracks[key].range() for key in layout}
        self._sums, self._layout = ClippedSums(ranges, device, self.exact), list(layout.items())
        return self._sums

    def push(self, mechanism: Mechanism, extra: Tensor) -> None:
        """Keep what a step released. It does not wait for the device."""
        self._step += 1
        if mechanism.sums.ranges:
            block, deviation, scale = mechanism.released_sums(extra)
            sampler = mechanism.sampler
            self._unread.append(
                _Release(block.clone(), mechanism.sums, deviation, scale, sampler.expected_size, sampler.rate)
            )

    def means(self, together: Groups = ()) -> dict[Hashable, Tensor]:
        """Each key's noisy mean `[size]`, in float64 on the CPU. A key is left out while nothing is known of it.

        The keys of each group in `together`, such as the states of one metric, share the longest of their windows.
        """
        return {key: torch.from_numpy(mean) for key, mean, _ in self._read(together)}

    def exact_means(self, together: Groups = ()) -> dict[Hashable, Tensor]:
        """The true means over the same windows as `means`."""
        if not self.exact:
            raise ValueError("Only Curves(exact=True) keeps the true means.")
        return {
            key: torch.from_numpy(_exact_mean(rows)) for key, _, rows in self._read(together) if rows[:, _COUNT].any()
        }

    def window_lengths(self, together: Groups = ()) -> dict[Hashable, int]:
        """Over how many of its latest steps each of `means` is taken."""
        return {key: len(rows) for key, _, rows in self._read(together)}

    def _read(self, together: Groups) -> Iterator[tuple[Hashable, np.ndarray, np.ndarray]]:
        new, windows, rows = self._new_rows(observe=False), {}, {}
        for key, track in self._tracks.items():
            rows[key] = track.with_rows(new.get(key, []))
            if len(rows[key]) and rows[key][0, _EXPECTED]:
                windows[key] = _Windows(rows[key], track.finder.size)
            elif rows[key][:, _COUNT].any():
                yield key, _exact_mean(rows[key]), rows[key]
        lengths = {key: each.length() for key, each in windows.items()}
        for group in together:
            if known := [key for key in group if key in lengths]:
                shared = min(max(lengths[key] for key in known), *(len(rows[key]) for key in known))
                lengths |= dict.fromkeys(known, shared)
        for key, length in lengths.items():
            if (mean := windows[key].mean(length)) is not None:
                yield key, mean, rows[key][:length]

    def _new_rows(self, *, observe: bool) -> dict[Hashable, list[np.ndarray]]:
        if waiting := [at for at, release in enumerate(self._unread) if not release.block.is_cpu]:
            blocks = [self._unread[at].block for at in waiting]
            fetched = torch.cat([block.to(blocks[0].device) for block in blocks]).cpu()  # one wait for them all
            for at, block in zip(waiting, fetched.split([len(block) for block in blocks]), strict=True):
                self._unread[at] = self._unread[at]._replace(block=block)
        new: dict[Hashable, list[np.ndarray]] = {}
        for release in self._unread:
            for key, row, bins, gains in release.by_key():
                new.setdefault(key, []).extend([] if row is None else [row])
                if observe:
                    self._tracks[key].finder.observe(bins, gains)
        return new

    def _revise(self) -> None:
        for key, rows in self._new_rows(observe=True).items():
            track = self._tracks[key]
            track.rows, track.last_step = track.with_rows(rows), self._step
            track.revise(self._step)
        self._unread = []
        self._tracks = {key: t for key, t in self._tracks.items() if self._step - t.last_step <= _LONGEST_WINDOW}


def _exact_mean(rows: np.ndarray) -> np.ndarray:
    totals = rows.sum(0)
    return np.split(totals[_SUM:], 2)[1] / totals[_COUNT]
