"""How the library refuses to train."""

from collections.abc import Sequence

from lightning_persample._errors import PrivacyError

__all__ = ["PrivacyError", "refuse", "some"]


def refuse(problems: Sequence[str]) -> None:
    """Raise one `PrivacyError` that lists every problem, if there is any."""
    if problems:
        raise PrivacyError("Cannot train privately:" + "".join(f"\n- {problem}" for problem in problems))


def some(names: Sequence[str]) -> str:
    """The first few of many names, for a message."""
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
