"""Block FP8 and MXFP4, as DeepSeek-V3 and gpt-oss are published. Each tile is decoded by itself."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import Mxfp4Dequantize

from overspill.core.cache.file_runs import part_of
from overspill.core.model import decoding
from overspill.core.model.loading_checks import load_with, require
from overspill.core.paging import file_values, storage_of, tiling
from overspill.core.paging.file_values import Segment

Tensor = torch.Tensor
_E4M3 = torch.float8_e4m3fn


def take_over(quantizer: Any) -> None:
    require(Fp8Dequantize, "_dequantize_one")
    kind = _Fp8 if quantizer.quantization_config.quant_method == "fp8" else _Mxfp4
    load_with(quantizer, "dequantize", kind)


class _Fp8(Fp8Dequantize):
    def _dequantize_one(
        self, quantized: Tensor, scales: Tensor, output_dtype: torch.dtype | None = None
    ) -> Tensor:
        quantized = file_values.before_cast(quantized, _E4M3)  # as older releases have made it
        block = self._block_of(quantized, scales)
        if not (block and quantized.dtype in (_E4M3, output_dtype)):
            return super()._dequantize_one(quantized, scales, output_dtype)
        is_packed = all(file_values.runs_of(each) for each in (quantized, scales))
        if not (is_packed and output_dtype and quantized.dtype is _E4M3):
            # transformers would take the blocks to be even, which is wrong if they are cut short.
            scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
            scales = scales[..., : quantized.shape[-2], : quantized.shape[-1]].contiguous()
            return super()._dequantize_one(quantized, scales, output_dtype)
        segments = list(_fp8_segments(quantized, scales, block, output_dtype))
        return _unread(quantized, segments, quantized.shape, output_dtype)

    def _block_of(self, codes: Tensor, scales: Tensor) -> tuple[int, int] | None:
        """The last blocks may be cut short, as in DeepSeek-V3's matrices of 576 rows."""
        if codes.dim() < 2 or scales.dim() != codes.dim() or scales.shape[:-2] != codes.shape[:-2]:
            return None
        (rows, columns), grid = codes.shape[-2:], scales.shape[-2:]
        stated = self.hf_quantizer.quantization_config.weight_block_size or (rows, columns)
        for height, width in (stated, (rows // grid[0] or 1, columns // grid[1] or 1)):
            if (math.ceil(rows / height), math.ceil(columns / width)) == grid:
                return height, width
        return None


def _fp8_segments(
    codes: Any, scales: Tensor, block: tuple[int, int], dtype: torch.dtype
) -> Iterator[Segment]:
    (rows, columns), (grid_rows, grid_columns) = codes.shape[-2:], scales.shape[-2:]
    code_runs, scale_runs = (file_values.runs_of(each) or [] for each in (codes, scales))
    most_bytes = tiling.tile_bytes(not storage_of(codes).runtime.device.is_host)
    step = max(1, most_bytes // (block[0] * columns * dtype.itemsize)) * block[0]
    row_bytes = grid_columns * scales.itemsize
    for matrix in range(math.prod(codes.shape[:-2])):
        for first in range(0, rows, step):
            count = min(step, rows - first)
            at, begin = matrix * grid_rows + first // block[0], (matrix * rows + first) * columns
            runs = part_of(scale_runs, at * row_bytes, (at + -(-count // block[0])) * row_bytes)
            runs += part_of(code_runs, begin, begin + count * columns)
            decode = functools.partial(decoding.fp8, (count, columns), block, scales.dtype, dtype)
            yield Segment(count * columns, dtype, runs, decode)


class _Mxfp4(Mxfp4Dequantize):
    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        given = {
            k.rpartition("_")[2]: v[0] if isinstance(v, list) else v for k, v in input_dict.items()
        }
        codes, scales = given.get("blocks"), given.get("scales")
        code_runs, scale_runs = file_values.runs_of(codes), file_values.runs_of(scales)
        if codes is None or scales is None or not (code_runs and scale_runs):
            return super().convert(input_dict, *args, **kwargs)
        if codes.dim() != 4 or codes.shape != (*scales.shape, decoding.MXFP4_BLOCK // 2):
            raise ValueError(f"Codes of {codes.shape} do not fit scales of {scales.shape}.")
        name = kwargs["full_layer_name"]
        dtype = kwargs["model"].get_parameter(name).dtype
        experts, rows, blocks = scales.shape
        count, shape = rows * blocks, (rows, blocks * decoding.MXFP4_BLOCK)
        decode = functools.partial(decoding.mxfp4_transposed, shape, dtype)
        size = count * decoding.MXFP4_BLOCK // 2
        segments = []
        for expert in range(experts):
            runs = part_of(scale_runs, expert * count, (expert + 1) * count)
            runs += part_of(code_runs, expert * size, (expert + 1) * size)
            segments.append(Segment(math.prod(shape), dtype, runs, decode))
        return {name: _unread(codes, segments, (experts, *shape[::-1]), dtype)}


def _unread(codes: Any, segments: list[Segment], shape: Any, dtype: torch.dtype) -> Tensor:
    return file_values.unread(storage_of(codes).runtime, segments, shape, dtype)
