"""The form of a convolution's weight gradient."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_persample.gradients.forms._basic import PASS_COST, Dense, Factored, Form, factoring_pays, gram_norms
from lightning_persample.gradients.forms._precision import wide_dtype
from lightning_persample.gradients.forms._products import gram, multiplies_halves, rounds_quickly

_MANY_ROWS, _FEW_CHANNELS = 128, 16
_PATCH_ELEMENTS = 2**20  # Patches are cut for a few samples at a time, so that they stay in the cache.


@dataclass
class Patches(Form):
    """Output gradients `[B, N, O, *out]` times patches of `inputs` `[B, N, I, *in]`, for `N` images a sample.

    It keeps the inputs and not their patches, which are larger by the size of the kernel.
    """

    grads: Tensor
    inputs: Tensor
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    label = "factored"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grads.shape[2], self.inputs.shape[2] // self.groups, *self.kernel

    @property
    def _rows(self) -> int:
        return self.grads.shape[1] * self.grads.shape[3:].numel()

    @property
    def _pixels(self) -> int:
        return self.inputs.shape[1] * self.inputs.shape[3:].numel()

    def __len__(self) -> int:
        return self.grads.shape[0]

    def select(self, samples: slice) -> "Patches":
        return replace(self, grads=self.grads[samples], inputs=self.inputs[samples])

    @property
    def _pays(self) -> bool:
        rows, outputs, channels = self._rows, self.shape[0] // self.groups, self.shape[1]
        matrix, stored = outputs * torch.Size(self.shape[1:]).numel(), rows * outputs + self._pixels * channels
        return factoring_pays(rows, matrix, stored, rows**2 * outputs + min(self._gram_costs()))

    def compact(self) -> Form:
        return self if self._pays else Dense(self.dense())

    def compact_rounded(self) -> Form:
        rounds = rounds_quickly(self.grads) or multiplies_halves(self.grads)
        if self._pays or not rounds or self.grads.dtype != self.inputs.dtype:
            return self.compact()
        return Dense(self._gradients(self.grads.dtype))

    @property
    def in_halves(self) -> bool:
        return multiplies_halves(self.grads)

    def dense(self) -> Tensor:
        return self._gradients(wide_dtype(self.grads.dtype))

    def _gradients(self, dtype: torch.dtype) -> Tensor:
        result = self.grads.new_empty(len(self), *self.shape, dtype=dtype)
        # Cutting patches pays where they are few or thin, and each serves many outputs.
        outputs, channels = self.shape[0] // self.groups, self.shape[1]
        many_patches = self._rows >= _MANY_ROWS and channels >= _FEW_CHANNELS
        grouped = self.grads.shape[1] == 1 and (many_patches or outputs < _FEW_CHANNELS)
        exact_halves = self.in_halves and dtype != self.grads.dtype  # No convolution kernel gives that.
        grouped &= not exact_halves or outputs < _FEW_CHANNELS
        for samples in self._pieces(self.inputs[0].numel() + self.grads[0].numel() if grouped else None):
            piece = self.select(samples)
            if grouped:  # Each sample becomes a group of channels of one image.
                grads, inputs = (
                    tensor.to(dtype).reshape(1, -1, *tensor.shape[3:]) for tensor in (piece.grads, piece.inputs)
                )
                result[samples] = self._weight_gradient(grads, inputs, len(piece) * self.groups).view(-1, *self.shape)
            elif exact_halves:
                result[samples] = piece._factored().dense().view(-1, *self.shape)
            else:
                factored = piece._factored()
                left, right = factored.left.to(dtype), factored.right.to(dtype)
                torch.matmul(left.mT, right, out=result[samples].view(-1, *factored.shape))
        return result

    def norms(self) -> tuple[Tensor, Tensor | None]:
        from_patches, from_pixels = self._gram_costs()
        if from_patches <= from_pixels:
            each = [self.select(samples)._factored().norms() for samples in self._pieces()]
        else:
            pieces = self._pieces(self.groups * max(self._pixels, self._rows) ** 2)
            each = [self.select(samples)._norms_from_pixels() for samples in pieces]
        squared = torch.cat([own for own, _ in each])
        return squared, torch.cat([own if terms is None else terms for own, terms in each])

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        if self.in_halves:
            found = weights.new_zeros(self.shape)
            for samples in self._pieces():
                factored = self.select(samples)._factored()
                factored.add_to(found.view(factored.shape), weights[samples])
            total.add_(found)
            return
        grads = self.grads * weights.view(-1, *[1] * (self.grads.ndim - 1))
        total.add_(self._weight_gradient(grads.flatten(0, 1), self.inputs.flatten(0, 1).to(grads.dtype), self.groups))

    def _gram_costs(self) -> tuple[int, int]:
        """The multiply-adds for the inner products of one group's patches: by cutting them, and from the pixels."""
        rows, patch = self._rows, torch.Size(self.shape[1:]).numel()
        shifts = 2 * PASS_COST * sum(self.kernel)
        return rows * patch * (rows + 2 * PASS_COST), max(self._pixels, rows) ** 2 * (self.shape[1] + shifts)

    def _norms_from_pixels(self) -> tuple[Tensor, Tensor | None]:
        """Two patches' inner product is the sum of their pixels', so shifted copies of the pixels' Gram give it."""
        pixels, grads = (self._by_group(tensor) for tensor in (self.inputs, self.grads))
        side = self.inputs.shape[1], *self.inputs.shape[3:]
        shifted = gram(pixels.mT).view(-1, *side, *side)
        for axis, (kernel, stride, padding, dilation, outputs) in enumerate(
            zip(self.kernel, self.stride, self.padding, self.dilation, self.grads.shape[3:], strict=True)
        ):
            shifted = shifted.movedim((2 + axis, 2 + axis + len(side)), (0, 1))
            summed = shifted.new_zeros(outputs, outputs, *shifted.shape[2:])
            for offset in range(-padding, kernel * dilation - padding, dilation):
                # The outputs whose pixel at this place in the kernel is not padding.
                first, last = max(0, -(offset // stride)), min(outputs - 1, (len(shifted) - 1 - offset) // stride)
                if first <= last:
                    seen = slice(first * stride + offset, last * stride + offset + 1, stride)
                    summed[first : last + 1, first : last + 1].add_(shifted[seen, seen])
            shifted = summed.movedim((0, 1), (2 + axis, 2 + axis + len(side)))
        products = gram(grads.mT)
        products.view(shifted.shape).mul_(shifted)
        return gram_norms(products)

    def _by_group(self, images: Tensor) -> Tensor:
        """`[B, N, C, *size]` to `[B, G, C / G, N * size]`."""
        return images.transpose(1, 2).reshape(len(self), self.groups, images.shape[2] // self.groups, -1)

    def _weight_gradient(self, grads: Tensor, inputs: Tensor, groups: int) -> Tensor:
        # Some kernels fail on unusual strides, even along an axis of length one.
        grads, inputs = (tensor.contiguous().view(-1).view(tensor.shape) for tensor in (grads, inputs))
        weight = grads.new_empty(grads.shape[1], *self.shape[1:])
        geometry = (self.stride, self.padding, self.dilation, False, [0] * len(self.kernel), groups)
        return torch.ops.aten.convolution_backward(grads, inputs, weight, None, *geometry, (False, True, False))[1]

    def _pieces(self, each: int | None = None) -> list[slice]:
        """A few samples at a time, given the elements that each takes; by default those of its patches."""
        each = each or self._rows * self.groups * torch.Size(self.shape[1:]).numel()
        step = max(1, _PATCH_ELEMENTS * (1 if self.grads.is_cpu else 64) // max(1, each))
        return [slice(start, start + step) for start in range(0, len(self), step)]

    def _factored(self) -> Factored:
        axes = len(self.kernel)
        patches = self.inputs
        if any(self.padding):
            patches = F.pad(patches, [side for width in reversed(self.padding) for side in (width, width)])
        for axis, (kernel, stride, dilation) in enumerate(zip(self.kernel, self.stride, self.dilation, strict=True)):
            patches = patches.unfold(3 + axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
            patches = patches.narrow(3 + axis, 0, self.grads.shape[3 + axis])
        # [B, N, I, *out, *kernel] to [B, G, I / G * kernel, N * out], with the long axis last for a quick copy.
        order = (0, 2, *range(3 + axes, 3 + 2 * axes), 1, *range(3, 3 + axes))
        patches = patches.permute(order).reshape(len(self), self.groups, torch.Size(self.shape[1:]).numel(), -1)
        return Factored(self._by_group(self.grads).mT, patches.mT)
