"""Chooses the range to which a logged value is clipped. It sees only noisy releases, so it costs no privacy."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lightning_persample.privacy._clipped_sums import MISSING, OCTAVES, SIZE_BINS, ZERO, Range, size_of

# Evidence is counted in deviations of its noise. Any bin must be surer than one that continues a known tail.
_SURE, _LIKELY = 5.5, 3.0
_DECAYS = np.array([[0.85], [0.995]])  # a short memory to follow a jump, and a long one to find a tail
_BULK = 0.1  # A bin with this share of the samples holds no outliers.
_REACH = 8  # A rarer bin counts as outliers if it is more octaves than this beyond the range.
_NEGLIGIBLE = 5  # Values of the other sign that are this many octaves smaller than the range are clipped unnoticed.
_SIGNAL, _SEARCH_SIGNAL = 0.6, 0.8
_SIDES = (slice(ZERO, None, -1), slice(ZERO, MISSING))  # each sign's bins, by octave

# A search matches the bins against bell curves over the octaves, each side with its own width. Values that spread over
# many octaves have a tail that is too thin to see and too heavy to cut off, so their range ends well above the peak.
_HEADROOM = {0.4: 0, 0.8: 1, 1.3: 3, 2.0: 5, 3.0: 7, 4.5: 10}  # in octaves, by the upper side's width
_WIDTHS = np.array([(lower, upper) for upper in _HEADROOM for lower in (0.4, 1.0, 2.0, 4.0)])
_OFFSETS = np.arange(-12, 13)
_BELLS = np.exp(-0.5 * (_OFFSETS / _WIDTHS[:, (_OFFSETS > 0).astype(int)]) ** 2)
# The last shape is that of nearly equal values that lie across the edge between two bins.
_SHAPES = np.vstack([_BELLS, np.isin(_OFFSETS, (-1, 0))])
_HEADROOMS = [*(_HEADROOM[upper] for _, upper in _WIDTHS), 0]
_SURE_OF_WIDTH = 9.0


class RangeFinder:
    """Follows the sizes of one key's values.

    In a search, every sample signals its bin. Once the range is found, only samples outside it do, and the others
    give their whole weight to the sum. So a range grows when it must, and shrinks only by a new search.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.known = False
        """Whether the range says anything yet. It is from 0 to 1 while only zeros have been seen."""
        self._tops = [0, OCTAVES // 2]  # the octaves of the negative and the positive end; 0 for none
        self.search()

    def search(self) -> None:
        self.searching = True
        self._evidence, self._precision = np.zeros((2, 2, SIZE_BINS))

    @property
    def ends(self) -> tuple[float, float]:
        low, high = (size_of(top) if top else 0.0 for top in self._tops)
        return (0.0 - low, high) if self.size == 1 else (-high, high)

    def _watched(self) -> list[int]:
        """For each sign, the octave above which samples signal."""
        return [max(top, max(self._tops) - _NEGLIGIBLE) for top in self._tops]

    def range(self, weight: float, mean: float, pull: float) -> Range:
        """The middle of the range is the centre that needs the least noise. But the draw's random size errs by the
        `mean`'s distance from the centre. `pull` is that error's share of both variances, at equal distances.
        """
        signals = np.full(SIZE_BINS, _SEARCH_SIGNAL if self.known else 1.0)
        if not self.searching:
            signals[:] = _SIGNAL
            negative, positive = self._watched()
            signals[ZERO - negative : ZERO + positive + 1] = 0
        low, high = self.ends
        mean, centre = min(max(mean, low), high), (low + high) / 2
        if self.size == 1 and not self.searching:
            centre = max(min(centre, high + pull * (mean - high)), low + pull * (mean - low))
        return Range(self.size, low, high, centre, weight, signals)

    def observe(self, bins: np.ndarray, gains: np.ndarray) -> None:
        """`bins` have noise of deviation 1, and would hold `gains` if every sample fell in them."""
        self._evidence = _DECAYS * self._evidence + gains * bins
        self._precision = _DECAYS * self._precision + gains * gains

    def revise(self) -> bool:
        """Move the range as the evidence asks. Returns whether the old one cut off the bulk of the values."""
        precision = np.maximum(self._precision, 1e-100)
        shares = np.where(self._evidence > _SURE * np.sqrt(precision), self._evidence / precision, 0).max(0)
        zeros, absent = shares[ZERO], shares[MISSING]
        shares[ZERO] = shares[MISSING] = 0
        before, bulk = self._watched(), shares >= _BULK
        if self.searching and not self._match():
            self.known |= bool(zeros > max(1 - absent, 0) / 2)
            return False
        signs = (0, 1) if self.size == 1 else (1,)  # A vector's bin is that of its norm.
        highest = {sign: _last(bulk[_SIDES[sign]]) for sign in signs}
        reach = max(*self._tops, *highest.values()) + _REACH
        for sign in signs:
            self._tops[sign] = max(self._tops[sign], highest[sign], _last(shares[_SIDES[sign]][: reach + 1]))
            self._tops[sign] = min(max(self._tops[sign], self._tail(sign)), OCTAVES)
        return any(highest[sign] > before[sign] for sign in signs)

    def _match(self) -> bool:
        """End the search, if a bell curve fits the bins surely enough."""
        scores = np.stack([self._evidence[-1, side] for side in _SIDES]) / np.sqrt(self._precision[-1, ZERO] + 1e-100)
        scores[:, 0] = 0
        around = sliding_window_view(np.pad(scores, [(0, 0), (_OFFSETS[-1],) * 2]), len(_OFFSETS), axis=1)
        fits = around @ _SHAPES.T / np.linalg.norm(_SHAPES, axis=1)
        sign, peak, shape = np.unravel_index(fits.argmax(), fits.shape)
        headroom = _HEADROOMS[shape]
        if fits.max() < (_SURE_OF_WIDTH if headroom else _SURE):
            return False
        self._tops = [0, 0]
        self._tops[sign if self.size == 1 else 1] = max(int(peak), 1) + headroom
        self.known, self.searching = True, False
        return True

    def _tail(self, sign: int) -> int:
        """The octave after the range's end, if the next few hold samples between them."""
        end = self._watched()[sign]
        evidence, precision = (each[-1, _SIDES[sign]][end + 1 : end + 4] for each in (self._evidence, self._precision))
        return end + 1 if (evidence.cumsum() > _LIKELY * np.sqrt(precision.cumsum())).any() else 0


def _last(marks: np.ndarray) -> int:
    (at,) = marks.nonzero()
    return int(at[-1]) if len(at) else 0
