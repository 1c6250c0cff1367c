"""Models as vectors, with the names that FLGo uses.

A model's coordinates are the floating-point parameters and buffers that it saves, each tied tensor once.
The functions take any ``nn.Module``; ``FModule`` is a base class that adds operators and methods.
"""

from ._algebra import cos_sim, dot, element_wise_func, exp, from_vector, log, normalize, to_vector
from ._average import average
from ._coordinates import get_module_from_model
from ._devices import with_multi_gpus
from ._module import FModule

__all__ = [
    "FModule",
    "average",
    "cos_sim",
    "dot",
    "element_wise_func",
    "exp",
    "from_vector",
    "get_module_from_model",
    "log",
    "normalize",
    "to_vector",
    "with_multi_gpus",
]
