"""Telling a mistake in the settings, which needs a line, from a fault in code, which needs its stack."""

import os
import sys
import traceback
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


def print_failure(error: Exception, message: str | None) -> None:
    """Prints ``message``, or the error's stack if there is none or the user has asked for stacks."""
    if message is None or os.environ.get("HYDRA_FULL_ERROR") == "1":
        traceback.print_exception(error)
    else:
        print(f"Error: {message}\n(HYDRA_FULL_ERROR=1 shows the stack.)", file=sys.stderr)


@contextmanager
def exiting_on_mistakes() -> Iterator[None]:
    """Ends the whole command, a sweep included, if the code inside finds a mistake in the settings."""
    try:
        yield
    except Exception as error:
        if not explains_itself(error):
            raise
        print_failure(error, describe(error))
        sys.exit(1)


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
