"""The table that `explain()` gives."""

from torch import nn


class Explanation(str):
    """Text that also shows as a table when it is the result of a cell or a prompt."""

    def __repr__(self) -> str:
        return str(self)


def explanation(model: nn.Module, handling: dict[str, tuple[str, str]], programs: int, why_loop: str | None) -> str:
    """One row for each parameter: its form, and how that came about."""
    unseen = ("zero", "not used in any batch so far") if programs else ("not known yet", "no step has been recorded")
    rows = [("parameter", "shape", "handled as", "why")]
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            how = ("skipped", "frozen")
        else:
            how = handling.get(name, unseen) if why_loop is None else ("loop", "one backward pass a sample")
        rows.append((name, str(list(parameter.shape)), *how))
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    table = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    if why_loop is None:
        heading = f"Method: graph. Programs recorded: {programs}."
    else:
        heading = f"Method: loop, because {why_loop}"
    return Explanation("\n".join([heading, "", *table]))
