"""The product with a paged 4-bit weight. Each pass pages the codes in once, and decodes some rows
at a time, so the weight is never whole in another form."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional

from overspill.core import torch_internals
from overspill.core.model import decoding
from overspill.core.paging import PagedTensor
from overspill.core.paging.leasing import run_leased
from overspill.core.paging.products import count_flops

Tensor = torch.Tensor
# A CPU wants the rows in its cache, unless many tokens make each product worth more than that. A
# GPU wants few, large kernels.
HOST_ELEMENTS, GPU_ELEMENTS = 1 << 21, 1 << 26
_TOKENS_FOR_MORE, _MOST_TIMES = 64, 8


def by_blocks(matmul_4bit: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps bitsandbytes' function, whose arguments these are."""

    @functools.wraps(matmul_4bit)
    def multiply(
        A: Tensor,
        B: Tensor,
        quant_state: Any,
        out: Any = None,
        bias: Any = None,
    ) -> Tensor:
        is_usual = out is None and A.numel() > 0 and A.shape[-1:] == quant_state.shape[1:]
        if not (is_usual and isinstance(B, PagedTensor)):
            return matmul_4bit(A, B, quant_state, out=out, bias=bias)
        return _Product.apply(A, bias, B.detach().view(-1).view(torch.uint8), quant_state)

    return torch_internals.hidden_from_compiler(multiply)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Any, codes: PagedTensor, state: Any) -> Tensor:
        ctx.codes, ctx.state = codes, state
        ctx.bias_dtype = None if bias is None else bias.dtype
        flat, bias = _plain(inputs).reshape(-1, inputs.shape[-1]), _plain(bias)

        def run(plain: list[Tensor], _: Any) -> Tensor:
            parts = [
                functional.linear(flat, values, None if bias is None else bias[rows])
                for rows, values in _decoded(plain, state, flat.dtype, len(flat))
            ]
            return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

        result = run_leased(run, [codes, state.absmax])
        _count(codes, state, len(flat))
        # The result must not be a view, since PEFT adds to it in place.
        return torch_internals.UNSAFE_VIEW(result, (*inputs.shape[:-1], state.shape[0]))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        state, flat = ctx.state, upstream.reshape(-1, upstream.shape[-1])
        to_inputs = to_bias = None

        def run(plain: list[Tensor], _: Any) -> Tensor:
            total = None
            for rows, values in _decoded(plain, state, state.dtype, len(flat)):
                part = flat[:, rows] @ values.to(flat.dtype)
                total = part if total is None else total.float().add_(part)
            assert total is not None
            return total.to(flat.dtype)

        if ctx.needs_input_grad[0]:
            to_inputs = run_leased(run, [ctx.codes, state.absmax]).view(*upstream.shape[:-1], -1)
            _count(ctx.codes, state, len(flat))
        if ctx.needs_input_grad[1]:
            to_bias = flat.sum(0, dtype=ctx.bias_dtype)
        return to_inputs, to_bias, None, None


def _decoded(
    plain: list[Tensor], state: Any, dtype: torch.dtype, tokens: int
) -> Iterator[tuple[slice, Tensor]]:
    """Some rows of the weight, which are valid until the next."""
    (codes, scales), (height, width), block = plain, state.shape, state.blocksize
    if state.nested:
        nested = state.state2
        options = ((1, len(scales)), (1, nested.blocksize), torch.float32)
        scales = decoding.decode(scales, nested.code, nested.absmax[None], *options).view(-1)
        scales += state.offset
    unit = block // math.gcd(width, block)
    on_host = HOST_ELEMENTS * min(math.ceil(tokens / _TOKENS_FOR_MORE), _MOST_TIMES)
    step = max(1, (on_host if codes.is_cpu else GPU_ELEMENTS) // (unit * width)) * unit
    memory = decoding.new_values((min(step, height) * width * codes.is_cpu,), dtype, codes.device)
    for first in range(0, height, step):
        count = min(step, height - first)
        begin, end = first * width, (first + count) * width
        own = codes[begin // 2 : -(-end // 2)], scales[begin // block : -(-end // block)]
        if codes.is_cpu:
            shape = (count, width) if unit == 1 else (1, end - begin)
            values = memory[: end - begin].view(shape)
            grid = own[1].float().view(shape[0], -1)
            decoding.decode(
                own[0], state.code, grid, shape, (1, block), dtype, high_first=True, out=values
            )
        else:
            decode = torch.ops.bitsandbytes.dequantize_4bit.default
            values = decode(*own, block, state.quant_type, (count, width), dtype)
        yield slice(first, first + count), values.view(count, width)


def _count(codes: PagedTensor, state: Any, rows: int) -> None:
    count_flops(codes, 2 * rows * math.prod(state.shape), rows)


def _plain(tensor: Any) -> Any:
    """No other paged tensor may be used while the codes are leased."""
    return tensor.to_plain() if isinstance(tensor, PagedTensor) else tensor
