"""The cross-entropy of a model's head and its gradients, computed a tile of logits at a time.

A tile is some tokens by some of the vocabulary. The forward pass keeps each token's largest logit
and its sum of exponentials, from which the backward pass makes the softmax of any tile. Each pass
pages the head in once, and each row of the head's gradient is finished before the next is begun,
so that no fp32 copy of the gradient is needed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from overspill.core.paging import PagedTensor, View, storage_of
from overspill.core.paging.leasing import new_gradient, run_leased
from overspill.core.paging.products import count_flops
from overspill.core.paging.tiled_products import is_tiled, take_turn
from overspill.core.ranks.job import current_job

NO_TARGET = -1
# The logits of a tile, from the results of the head's linear layers and the tile's columns.
Formula = Callable[[Sequence[Tensor], slice], Tensor]


class Tiling(NamedTuple):
    tokens: int
    columns: int
    kept_bytes: int  # tiles are kept for the backward pass up to this, and the rest recomputed


# A CPU wants a tile in its cache. A GPU wants few, large kernels.
CPU_TILING = Tiling(512, 2048, 128 << 20)
GPU_TILING = Tiling(4096, 8192, 512 << 20)


@dataclass
class Layer:
    """A linear layer that has an output for each token of the vocabulary."""

    weight: Tensor
    bias: Tensor | None
    is_tied: bool  # another module uses the weight too
    passes: int = 0  # losses taken of the layer's logits so far; each makes a gradient


class Logits(NamedTuple):
    """Stands for `formula([linear(inputs[i], layers[i]) ...])[..., :vocabulary]`."""

    layers: tuple[Layer, ...]
    inputs: tuple[Tensor, ...]  # of the type in which each product is computed
    formula: Formula
    vocabulary: int


def token_losses(logits: Logits, targets: Tensor) -> Tensor:
    """Each token's cross-entropy, or its log-sum-exp if it has NO_TARGET, in at least fp32. The
    inputs have a row for each target."""
    for layer in logits.layers:
        layer.passes += 1
    tensors = (*logits.inputs, *_parameters(logits.layers))
    needs_backward = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    with torch.autocast(targets.device.type, enabled=False):
        return _TokenLosses.apply(logits._replace(inputs=()), targets, needs_backward, *tensors)


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Logits, targets: Tensor, needs_backward: bool, *tensors: Tensor
    ) -> Tensor:
        inputs, parameters = tensors[: len(logits.layers)], tensors[len(logits.layers) :]
        tiling = CPU_TILING if targets.is_cpu else GPU_TILING
        # fp16 gradients underflow unless they start from the loss scale, which comes later.
        ctx.is_early = needs_backward and not (
            any(each.requires_grad for each in parameters)
            or any(each.dtype is torch.float16 for each in inputs)
            or any(map(is_tiled, parameters))  # which would be read again for each few tokens
        )
        _count_products(logits.layers, len(targets), is_backward=False)
        if ctx.is_early:
            losses, gradients = run_leased(
                lambda plain, _: _with_frozen_head(logits, tiling, inputs, plain, targets),
                parameters,
            )
            ctx.save_for_backward(*gradients)
            ctx.dtypes = [each.dtype for each in inputs]
            _count_products(logits.layers, len(targets), is_backward=True)
            return losses
        ctx.tiles = _Tiles(logits, tiling if needs_backward else tiling._replace(kept_bytes=0))
        ctx.layers = logits.layers
        ctx.save_for_backward(targets, *inputs)
        return _run_paged(lambda plain, _: ctx.tiles.forward(inputs, plain, targets), parameters)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.is_early:
            for i, (each, dtype) in enumerate(zip(ctx.saved_tensors, ctx.dtypes, strict=True)):
                gradients[3 + i] = (each * upstream[:, None]).to(dtype)
            return tuple(gradients)
        targets, *inputs = ctx.saved_tensors
        parameters = _parameters(ctx.layers)
        trained = {i: _gradient_for(p, ctx.layers) for i, p in enumerate(parameters)}
        outputs = {i: each for i, each in trained.items() if each is not None}

        def run(plain: list[Tensor], filled: list[Tensor]) -> list[Tensor]:
            by_place = dict(zip(outputs, filled, strict=True))
            return ctx.tiles.backward(inputs, plain, targets, upstream, by_place)

        with torch.autocast(targets.device.type, enabled=False):
            sums = _run_paged(run, parameters, list(outputs.values()))
        _count_products(ctx.layers, len(targets), is_backward=True)
        to_inputs = [total.to(each.dtype) for total, each in zip(sums, inputs, strict=True)]
        return (None, None, None, *to_inputs, *trained.values())


class _Tiles:
    """Both passes for one set of tokens. `parameters` are as `_parameters` orders them."""

    def __init__(self, logits: Logits, tiling: Tiling) -> None:
        self._logits, self._tiling = logits, tiling
        self._kept: dict[tuple[int, int], list[Tensor]] = {}
        biased = [i for i, layer in enumerate(logits.layers) if layer.bias is not None]
        self._bias_places = {i: place for place, i in enumerate(biased, len(logits.layers))}

    def forward(
        self, inputs: Sequence[Tensor], parameters: Sequence[Tensor], targets: Tensor
    ) -> Tensor:
        wide = _wide(inputs[0].dtype)
        # Finite, so that a tile whose logits are all -inf adds zeros.
        self._largest = inputs[0].new_full((len(targets), 1), torch.finfo(wide).min, dtype=wide)
        self._sums, picked = torch.zeros_like(self._largest), torch.zeros_like(self._largest)
        room = self._tiling.kept_bytes
        for columns in self._columns():
            sliced = self._sliced(inputs, parameters, columns)
            for rows in _slices(len(targets), self._tiling.tokens):
                products = _products(inputs, sliced, rows)
                if (room := room - sum(each.nbytes for each in products)) >= 0:
                    self._kept[rows.start, columns.start] = products
                tile = self._logits.formula(products, columns)
                places, is_here = _places(targets[rows], columns)
                picked[rows].add_(tile.gather(1, places).where(is_here, 0))
                before = self._largest[rows]
                largest = torch.maximum(before, tile.amax(1, keepdim=True))
                added = (tile - largest).exp_().sum(1, keepdim=True)
                self._sums[rows].mul_((before - largest).exp_()).add_(added)
                before.copy_(largest)
        return (self._sums.log() + (self._largest - picked)).squeeze(1)

    def backward(
        self,
        inputs: Sequence[Tensor],
        parameters: Sequence[Tensor],
        targets: Tensor,
        upstream: Tensor,
        outputs: dict[int, Tensor],
    ) -> list[Tensor]:
        """Returns the inputs' gradients, and fills those of the parameters that have an output."""
        upstream = upstream[:, None]
        factors = upstream / self._sums
        to_inputs = [torch.zeros_like(each, dtype=_wide(each.dtype)) for each in inputs]
        for columns in self._columns():
            sliced = self._sliced(inputs, parameters, columns)
            totals = {place: _zeroed_wide(each[columns]) for place, each in outputs.items()}
            for rows in _slices(len(targets), self._tiling.tokens):
                kept = self._kept.pop((rows.start, columns.start), None)
                products = kept or _products(inputs, sliced, rows)
                tile, pull_back = _differentiated(self._logits.formula, products, columns)
                gradient = (tile - self._largest[rows]).exp_().mul_(factors[rows])
                places, is_here = _places(targets[rows], columns)
                gradient.scatter_add_(1, places, -upstream[rows].where(is_here, 0))
                for i, part in enumerate(pull_back(gradient)):
                    _add_product(to_inputs[i][rows], part, sliced[i][0])
                    if i in totals:
                        _add_product(totals[i], part.t(), inputs[i][rows])
                    if (bias := totals.get(self._bias_places.get(i, -1))) is not None:
                        bias.add_(part.sum(0, dtype=bias.dtype))
            for place, total in totals.items():
                if total.dtype != outputs[place].dtype or isinstance(outputs[place], PagedTensor):
                    outputs[place][columns] = total
        for each in outputs.values():
            each[self._logits.vocabulary :].zero_()
        return to_inputs

    def _columns(self) -> list[slice]:
        return _slices(self._logits.vocabulary, self._tiling.columns)

    def _sliced(
        self, inputs: Sequence[Tensor], parameters: Sequence[Tensor], columns: slice
    ) -> list[list[Tensor]]:
        """Each layer's weight and perhaps its bias, cast as autocast would cast the whole."""
        places = [[i, self._bias_places.get(i)] for i in range(len(inputs))]
        return [
            [_rows(parameters[place], columns).to(each.dtype) for place in own if place is not None]
            for each, own in zip(inputs, places, strict=True)
        ]


def _run_paged(
    function: Callable[[list[Tensor], list[Tensor]], Any],
    parameters: Sequence[Tensor],
    outputs: Sequence[Tensor] = (),
) -> Any:
    """As `run_leased`, but a head that has tiles stays paged, and is read some rows at a time."""
    if any(map(is_tiled, parameters)):
        return function(list(parameters), list(outputs))
    return run_leased(function, parameters, outputs)


def _rows(parameter: Tensor, rows: slice) -> Tensor:
    """Micro-batches share each tile of a frozen head. A trained one must be passed in one turn, or
    each micro-batch would have a gradient of its own in the store."""
    part = parameter[rows]
    if not isinstance(part, PagedTensor):
        return part
    storage = storage_of(part)
    take_turn(storage if parameter.requires_grad else next(storage.split(View.of(part))).tile)
    return part.to_plain()


def _with_frozen_head(
    logits: Logits,
    tiling: Tiling,
    inputs: Sequence[Tensor],
    parameters: Sequence[Tensor],
    targets: Tensor,
) -> tuple[Tensor, list[Tensor]]:
    """The losses, and the gradient of each by its token's inputs. It takes as many tokens at a time
    as can keep all their tiles, so no logit is computed twice and the head is read only once."""
    token_bytes = logits.vocabulary * sum(each.itemsize for each in inputs)
    count = max(1, tiling.kept_bytes // token_bytes)
    tiling = tiling._replace(columns=tiling.columns * max(1, tiling.tokens // count))
    losses = targets.new_empty(len(targets), dtype=_wide(inputs[0].dtype))
    gradients = [torch.empty_like(each, dtype=_wide(each.dtype)) for each in inputs]
    for rows in _slices(len(targets), count):
        tiles, some = _Tiles(logits, tiling), [each[rows] for each in inputs]
        losses[rows] = tiles.forward(some, parameters, targets[rows])
        parts = tiles.backward(some, parameters, targets[rows], torch.ones_like(losses[rows]), {})
        for gradient, part in zip(gradients, parts, strict=True):
            gradient[rows] = part
    return losses, gradients


def _differentiated(
    formula: Formula, products: list[Tensor], columns: slice
) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]:
    """A tile, and the function from its gradient to those of the products."""
    leaves = [each.detach().requires_grad_() for each in products]
    # These hooks displace those of `activations: disk`, which would store what is needed at once.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.enable_grad(), hooks:
        tile = formula(leaves, columns)
    if tile is leaves[0]:
        return products[0], lambda gradient: [gradient.to(tile.dtype)]
    return tile.detach(), lambda gradient: torch.autograd.grad(
        tile, leaves, gradient.to(tile.dtype)
    )


def _parameters(layers: Sequence[Layer]) -> list[Tensor]:
    return [each.weight for each in layers] + [e.bias for e in layers if e.bias is not None]


def _gradient_for(parameter: Tensor, layers: Sequence[Layer]) -> Tensor | None:
    """Memory for a gradient. A gradient that is about to be added to another is a dense tensor,
    which the budget leaves room for: in the store it would be written to disk before the sum is. A
    tied weight's gradient waits in the store for the embedding's gradient."""
    if not parameter.requires_grad:
        return None
    layer = next((each for each in layers if each.weight is parameter), None)
    if isinstance(parameter, PagedTensor) and is_tiled(parameter):
        return new_gradient(parameter)
    if (
        isinstance(parameter, PagedTensor)
        and layer is not None
        and layer.passes == 1
        and parameter.is_leaf
        and (_awaits_other_use(layer) if layer.is_tied else parameter.grad is None)
        and parameter.grad_dtype == parameter.dtype
    ):
        return new_gradient(parameter)
    return torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)


def _awaits_other_use(layer: Layer) -> bool:
    step = current_job().step
    return step is None or not step.sums.has_early_sum(layer.weight)


def _count_products(layers: Sequence[Layer], tokens: int, is_backward: bool) -> None:
    """Adds the FLOPs to `stats`, which counts no recomputation."""
    for weight in (layer.weight for layer in layers):
        if isinstance(weight, PagedTensor):
            count = 2 if is_backward and weight.requires_grad else 1
            count_flops(weight, 2 * count * tokens * weight.numel(), tokens)


def _products(inputs: Sequence[Tensor], sliced: list[list[Tensor]], rows: slice) -> list[Tensor]:
    pairs = zip(inputs, sliced, strict=True)
    return [torch.nn.functional.linear(each[rows], *own) for each, own in pairs]


def _places(targets: Tensor, columns: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in a tile, and whether it lies there. A mask, unlike a selection of
    rows, needs no wait for the GPU."""
    offsets = targets[:, None] - columns.start
    places = offsets.clamp(0, columns.stop - columns.start - 1)
    return places, places == offsets


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)


def _zeroed_wide(part: Tensor) -> Tensor:
    wide = _wide(part.dtype)
    is_usable = part.dtype == wide and not isinstance(part, PagedTensor)
    return part.zero_() if is_usable else torch.zeros_like(part, dtype=wide)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
