"""The rows of embedding tables that stand for padding, which must get no noise as they get no gradient."""

from collections import defaultdict
from collections.abc import Callable

from torch import Tensor, nn

from lightning_persample.gradients._autograd import leaf_of, nodes_behind


def padding_rows(model: nn.Module, blank_loss: Callable[[], Tensor | None]) -> dict[str, int]:
    """By parameter name, the padding row of each table that has no other use.

    Zeroing them in the noisy gradient costs no privacy, because the choice follows from the model alone: from which
    modules hold the table, and from the graph of `blank_loss()`, the loss of a batch that holds no data.
    """
    uses: dict[Tensor, set[int | None]] = defaultdict(set)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag) and name == "weight"
            uses[parameter].add(module.padding_idx if is_table else None)  # type: ignore[arg-type]
    rows = {table: row for table, (row, *others) in uses.items() if row is not None and not others}
    if rows and (loss := blank_loss()) is not None:
        for node in nodes_behind(loss):
            if not type(node).__name__.startswith("Embedding"):
                for source, _ in node.next_functions:
                    rows.pop(leaf_of(source), None)  # type: ignore[arg-type]
    return {name: rows[parameter] for name, parameter in model.named_parameters() if parameter in rows}
