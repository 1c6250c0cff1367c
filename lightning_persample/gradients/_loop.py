"""The loop method: a sample's gradient by its definition."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_persample.data._micro_batches import NOT_COLLATED, collate, is_our_own
from lightning_persample.data._samples import copied
from lightning_persample.gradients._errors import MethodError
from lightning_persample.gradients._objective import Objective, dry_run
from lightning_persample.gradients.forms._micro_batch import LoopGradient, Put
from lightning_persample.gradients.forms._precision import squared_norms
from lightning_persample.gradients.graph._classify import MEAN_LOSSES
from lightning_persample.gradients.graph._forward import uncompiled
from lightning_persample.gradients.graph._walk import Graph, kind, leaf_of, walk
from lightning_persample.model._index import ModelIndex
from lightning_persample.model._snapshot import untouched
from lightning_persample.model._stand_in import StandIn

T = TypeVar("T")

_ROUNDING = 1e-4


def gradient_of(loss: Tensor | None, parameters: dict[str, torch.nn.Parameter]) -> dict[str, Tensor]:
    """The ordinary gradient of a loss, for the parameters that it uses. No `.grad` is left changed."""
    if loss is None:
        return {}
    found: list[Tensor | None]
    graph, seed = walk(loss), torch.ones_like(loss)
    with ExitStack() as stack:
        stack.enter_context(_with_sound_norm_kernels(loss, graph))
        if not any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in graph):
            found = list(torch.autograd.grad(loss, list(parameters.values()), seed, allow_unused=True))
        else:
            # A custom Function may run a backward pass of its own, as reentrant checkpointing does, and the
            # parameters inside it are then reached only through `.grad`.
            stack.enter_context(_grads_put_aside(parameters, graph))
            loss.backward(seed)
            found = [parameter.grad for parameter in parameters.values()]
    return {name: grad.to_dense() for name, grad in zip(parameters, found, strict=True) if grad is not None}


def map_gradient(
    loss: Tensor | None, parameters: dict[str, torch.nn.Parameter], function: Callable[[str, Tensor], T]
) -> dict[str, T]:
    """`function(name, gradient)` for each parameter that the loss uses. A sharded model's are never held together."""
    if loss is not None and streams(parameters):
        return _map_streamed(loss, parameters, function)
    gradients = gradient_of(loss, parameters)
    return {name: function(name, gradients.pop(name)) for name in list(gradients)}


def sample_gradient(position: int, loss: Tensor | None, parameters: dict[str, torch.nn.Parameter]) -> LoopGradient:
    """The gradient of one sample's loss."""
    if loss is not None and streams(parameters):
        return StreamedGradient(position, parameters, loss)
    return LoopGradient(position, parameters, gradient_of(loss, parameters))


class StreamedGradient(LoopGradient):
    """One sample's gradient on a sharded model. One backward pass takes its norms, and a second one adds it."""

    def __init__(self, position: int, parameters: dict[str, torch.nn.Parameter], loss: Tensor) -> None:
        super().__init__(position, parameters, {})
        self._parameters, self._loss = parameters, loss
        self._squared = _map_streamed(loss, parameters, lambda _, gradient: squared_norms(gradient[None])[0], keep=True)
        zero = self.squared_norms[0, 0]
        self.squared_norms = torch.stack([self._squared.get(name, zero).to(zero) for name in self.names])[None]

    def one_by_one(self, order: Iterable[str], weights: Tensor, put: Put) -> None:
        """A backward pass need not repeat itself, so each gradient is held to the norm that was measured."""
        if not weights.any():
            return
        factors = dict(zip(self.names, weights[0].expand(len(self.names)), strict=True))

        def visit(name: str, gradient: Tensor) -> None:
            if name in self._squared:
                gradient = gradient.nan_to_num(0, 0, 0)
                measured, now = self._squared[name], squared_norms(gradient[None])[0]
                factor = factors[name] * torch.where(now > measured, (measured / now).sqrt(), 1)
                put(name, lambda total: total.addcmul_(gradient, factor.to(total)))

        with uncompiled():
            _map_streamed(self._loss, self._parameters, visit)

    def add_to(self, totals: Mapping[str, Tensor], weights: Tensor) -> None:
        self.one_by_one((), weights, lambda name, add: add(totals[name]))


def streams(parameters: dict[str, torch.nn.Parameter]) -> bool:
    """Whether some of these are sharded, so that their gradients must not be held together."""
    return any(isinstance(parameter, StandIn) for parameter in parameters.values())


def _map_streamed(
    loss: Tensor, parameters: dict[str, torch.nn.Parameter], function: Callable[[str, Tensor], T], *, keep: bool = False
) -> dict[str, T]:
    """Each gradient is dropped as soon as `function` has seen it. With `keep`, the graph can be used again."""
    results: dict[str, T] = {}

    def take(name: str, parameter: Any) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        if name in results:
            raise MethodError(
                f"The gradient of the sharded parameter '{name}' comes in parts, as when reentrant activation "
                "checkpointing covers one of several uses, so it cannot be clipped. Pass use_reentrant=False."
            )
        results[name] = function(name, gradient.to_dense())

    graph = walk(loss)
    with ExitStack() as stack:
        stack.enter_context(_with_sound_norm_kernels(loss, graph))
        stack.enter_context(_grads_put_aside(parameters, graph))
        for name, parameter in parameters.items():
            stack.enter_context(parameter.register_post_accumulate_grad_hook(partial(take, name)))
        loss.backward(torch.ones_like(loss), retain_graph=keep)
    return results


@contextmanager
def _grads_put_aside(parameters: dict[str, torch.nn.Parameter], graph: Graph) -> Iterator[None]:
    with ExitStack() as stack:
        for leaf in {*parameters.values(), *(leaf for leaf in map(leaf_of, graph) if leaf is not None)}:
            stack.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        yield


@contextmanager
def _with_sound_norm_kernels(loss: Tensor, graph: Graph) -> Iterator[None]:
    with ExitStack() as stack:
        for node in graph if loss.is_cpu else ():
            if "Norm" in type(node).__name__:
                stack.enter_context(node.register_prehook(_with_plain_strides))
        yield


def _with_plain_strides(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """With a batch of one, strides can fit two memory formats, and the CPU's norm kernels then read the wrong one."""
    return tuple(
        grad if grad is None or grad.ndim < 3 or len(grad) > 1 else grad.clone(memory_format=torch.contiguous_format)
        for grad in grads
    )


def loss_alone(
    objective: Objective, sample: Any, batch: Any = NOT_COLLATED, *, watched: Objective | None = None
) -> Tensor | None:
    """The loss of one sample, by way of `watched` if that is given.

    If only a batch of one fails, the error says why one was run.
    """
    try:
        batch = collate(objective.collate_fn, [sample]) if batch is NOT_COLLATED else batch
        with torch.enable_grad(), uncompiled():
            return (watched or objective).evaluate(batch, 1)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if is_our_own(error) or not _runs_on_two(objective, sample):
            raise
        norms = ModelIndex.of(objective.model).batch_norms
        fix = (
            f"BatchNorm in training mode ('{norms[0]}') needs more: use replace_batch_norm(model) or eval mode."
            if norms
            else "Make it work on one sample: use squeeze(dim) for squeeze(), and compute metrics at the epoch's end."
        )
        raise RuntimeError(
            f"The loss failed on a batch of one sample, with {type(error).__name__}: {error}\n"
            "A batch of one was run because it defines a sample's own gradient, for the loop method and for "
            f"the check of the graph method. {fix}"
        ) from error


def loss_of_rows(
    objective: Objective, rows: Sequence[Any], batch: Any, *, watched: Objective | None = None
) -> Tensor | None:
    """As `loss_alone`, for one sample or for the rows of a group as one batch. A loss for each row is averaged."""
    if len(rows) == 1:
        return loss_alone(objective, rows[0], batch, watched=watched)
    batch = collate(objective.collate_fn, rows) if batch is NOT_COLLATED else batch
    with torch.enable_grad(), uncompiled():
        loss = (watched or objective).evaluate(batch, len(rows))
        return loss.mean() if loss is not None and loss.ndim else loss


def _runs_on_two(objective: Objective, sample: Any) -> bool:
    try:
        _dry_gradient_norm(objective, [sample, sample], differentiate=False)
    except Exception:
        return False
    return True


def _dry_gradient_norm(objective: Objective, samples: Sequence[Any], *, differentiate: bool = True) -> float:
    with dry_run(), untouched(objective.model), torch.enable_grad(), uncompiled():
        loss = objective.evaluate(collate(objective.collate_fn, list(map(copied, samples))), len(samples))
        norms = map_gradient(loss if differentiate else None, objective.trainable(), lambda _, g: g.float().norm())
        return float(sum(norm.cpu() for norm in norms.values()))


def learns_only_from_batches(objective: Objective, samples: Sequence[Any]) -> bool:
    """Whether these samples have a gradient together and none alone, as under a Cox or InfoNCE loss."""
    try:
        first = _dry_gradient_norm(objective, samples[:1])
        if first > _ROUNDING or len(samples) < 2:
            return False
        together = _ROUNDING * _dry_gradient_norm(objective, samples)
        return first < together and all(_dry_gradient_norm(objective, [each]) < together for each in samples[1:])
    except (RuntimeError, ValueError, IndexError):  # Code for the loop need not run on a batch.
        return False


def warn_of_class_weights(loss: Tensor | None) -> None:
    """Given one sample's loss."""
    for node in walk(loss) if loss is not None else ():
        weighted_mean = kind(node) in MEAN_LOSSES and node._saved_reduction == 1 and node._saved_weight is not None
        if weighted_mean and node._saved_target.numel() == 1:
            warnings.warn(
                "The class weights of this mean loss have no effect: on one sample, a weighted mean divides by "
                'the very weight that it multiplied by. Use reduction="none", and take the plain mean of that. '
                "Clipping removes such a weight too, so in private training draw rare classes more often, with a "
                "WeightedRandomSampler.",
                stacklevel=2,
            )
            return
