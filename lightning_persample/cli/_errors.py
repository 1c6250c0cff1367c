"""Telling a mistake in the settings, which needs a line, from a fault in code, which needs its stack."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch.utilities.exceptions import MisconfigurationException
from omegaconf.errors import OmegaConfBaseException

from lightning_persample.gradients._errors import SamplesMixError
from lightning_persample.privacy._errors import PrivacyError


class ConfigError(Exception):
    """A setting is wrong; the message says which."""


def explains_itself(error: BaseException) -> bool:
    refusals = (ConfigError, PrivacyError, SamplesMixError, MisconfigurationException, OmegaConfBaseException)
    return isinstance(error, refusals)


def describe(error: BaseException) -> str:
    return str(error) if explains_itself(error) else f"{type(error).__name__}: {error}"


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Report any failure inside as a mistake in the config at ``key``."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None and type(cause).__module__.startswith("hydra."):
            cause = cause.__cause__
        raise ConfigError(f"{key}: {str(cause).strip() or type(cause).__name__}") from error
