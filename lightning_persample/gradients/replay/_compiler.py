"""A function of tensors with fixed shapes, through `torch.compile`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from lightning_persample.gradients.replay._listing import Function

_MOST_NODES = 50_000
_OPTIONS = {
    "fallback_random": True,  # The compiler's own generator takes only 32 bits from the secret one.
    "emulate_precision_casts": True,
}


def compiled(function: Function, inputs: Sequence[Tensor], device: torch.device) -> Function:
    """It is traced on tensors with no values, and compiled in its first call. On CUDA it runs as a CUDA graph, whose
    results the next call overwrites.
    """
    graph = make_fx(lambda *tensors: function(*tensors), tracing_mode="fake")(*inputs)
    graph.graph.eliminate_dead_code()
    if len(graph.graph.nodes) > _MOST_NODES:
        raise RuntimeError(f"the step has more than {_MOST_NODES} operators")
    graph.recompile()
    # On a CPU, channels-last saves less than it costs to copy the activations back for their norms.
    options = _OPTIONS | dict.fromkeys(("triton.cudagraphs", "layout_optimization"), device.type == "cuda")
    whole = torch.compile(graph.forward, fullgraph=True, dynamic=False, options=options)  # type: ignore[arg-type]

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        with torch.compiler.set_stance("default"):
            return whole(*tensors)

    return run
