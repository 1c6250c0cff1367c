"""Batches of one, as the truth that the engine is held to."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate

from lightning_persample import PerSampleEngine


def truth(case, samples=None):
    """Each trainable parameter's gradients, [B, *shape]."""
    collate = case.collate_fn or default_collate
    trainable = {name: p for name, p in case.model.named_parameters() if p.requires_grad}
    rows = {name: [] for name in trainable}
    for sample in samples or case.samples:
        case.model.zero_grad()
        case.loss_fn(collate([sample])).sum().backward()
        for name, p in trainable.items():
            rows[name].append(torch.zeros_like(p) if p.grad is None else p.grad.to_dense().clone())
    case.model.zero_grad()
    return {name: torch.stack(grads) for name, grads in rows.items()}


def engine_for(case, **options):
    return PerSampleEngine(case.model, case.loss_fn, collate_fn=case.collate_fn, **options)


def flat(by_name, start=1):
    return torch.cat([values.reshape(*values.shape[:start], -1) for values in by_name.values()], -1).double()


def assert_matches(grads, expected, tolerance=1e-9):
    """Every view of `grads` agrees with the gradients `expected`."""
    rows = flat(expected)
    weights = torch.linspace(-1, 2, len(rows), dtype=torch.float64, device=rows.device)
    by_parameter = {name: values.reshape(len(rows), -1).double().norm(dim=1) for name, values in expected.items()}
    assert list(grads.norms_by_parameter()) == list(expected)
    for view, found, due in (
        ("norms", grads.norms(), rows.norm(dim=1)),
        ("norms_by_parameter", flat(grads.norms_by_parameter()).square(), flat(by_parameter).square()),
        ("gram", grads.gram(), rows @ rows.T),
        ("weighted_sum", flat(grads.weighted_sum(weights), 0), weights @ rows),
        ("materialize", flat(grads.materialize()), rows),
    ):
        assert found.shape == due.shape, view
        assert (found - due).norm() <= tolerance * due.norm(), view


class OwnDraws(TorchDispatchMode):
    """Gives each sample the same random masks and noise in whatever batch it is, however that is padded."""

    def __init__(self, ids):
        super().__init__()
        self.ids, self.calls = ids, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        name = func._opname.rstrip("_")
        if name in ("bernoulli", "randn_like", "rand"):
            self.calls += 1
            place = self.ids.double() * 0.731 + self.calls * 1.37
            for axis, length in enumerate(out.shape[1:]):
                place = place[..., None] + torch.arange(length) * (0.619 + axis * 0.257)
            uniform = (place.sin() * 43758.5453).remainder(1)
            if name == "bernoulli":
                out.copy_(uniform < (args[1] if len(args) > 1 else 0.5))
            else:
                out.copy_(uniform if name == "rand" else 4 * uniform - 2)
        return out


def with_own_draws(case):
    """The same case, with each sample's random draws tied to the sample."""
    collate, loss_fn = case.collate_fn or default_collate, case.loss_fn

    def own_loss(batch):
        with OwnDraws(batch[0]):
            return loss_fn(batch[1])

    def own_collate(samples):
        return torch.tensor([i for i, _ in samples]), collate([sample for _, sample in samples])

    return type(case)(case.model, own_loss, list(enumerate(case.samples)), own_collate)
