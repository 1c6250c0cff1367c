"""One look at a model's modules, for everything that needs to know what the model holds."""

from dataclasses import dataclass, field

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin


@dataclass
class ModelIndex:
    """A model's modules by path, with the kinds that need special care."""

    modules: dict[str, nn.Module]
    recurrent: list[nn.Module] = field(default_factory=list)
    batch_norms: list[str] = field(default_factory=list)  # Those that use the batch's statistics.
    modes: list[bool] = field(default_factory=list)
    compiled: bool = False
    lazy: bool = False

    @classmethod
    def of(cls, model: nn.Module) -> "ModelIndex":
        index = cls(dict(model.named_modules()), compiled=bool(vars(model).get("_compiler_ctx")))
        for path, module in index.modules.items():
            index.modes.append(module.training)
            index.compiled |= "_orig_mod" in module._modules or module._compiled_call_impl is not None
            index.lazy |= isinstance(module, LazyModuleMixin)
            if isinstance(module, nn.RNNBase):
                index.recurrent.append(module)
            elif isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
                index.batch_norms.append(path)
        return index
