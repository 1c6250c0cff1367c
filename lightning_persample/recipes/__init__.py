"""The models and data modules that the command's configs name."""

from ._data import DigitBags, Digits
from ._models import BagAttention, DigitsCNN

__all__ = ["BagAttention", "DigitBags", "Digits", "DigitsCNN"]
