"""The error with which the library refuses to train."""


class PrivacyError(RuntimeError):
    """The guarantee cannot be kept in this set-up. The message names the cause and the way out."""
