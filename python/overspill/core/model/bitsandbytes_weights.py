"""Pages bitsandbytes' weights as they load. Its layers, and PEFT's, stay as they are."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import bitsandbytes as bnb
import torch
from transformers.integrations import bitsandbytes as stock
from transformers.pytorch_utils import Conv1D

from overspill import _native
from overspill.core.model import four_bit, in_place, loading_checks
from overspill.core.paging import PagedTensor, View, patching, storage_of, tiles
from overspill.core.paging.tensor import become_paged
from overspill.core.ranks.job import current_job
from overspill.core.store import Runtime

Tensor = torch.Tensor
_HOST = torch.device("cpu")
# Quantizing on a CPU takes some tens of bytes of temporaries for each element.
_HOST_ELEMENTS, _GPU_ELEMENTS = 1 << 19, 1 << 24
_NESTED_BLOCK = 256
_PATCHES = [patching.Wrapper(bnb, "matmul_4bit", four_bit.by_blocks)]


def take_over(quantizer: Any) -> None:
    settings = quantizer.quantization_config
    if settings.load_in_8bit and settings.llm_int8_has_fp16_weight:
        raise _native.ConfigError(
            "llm_int8_has_fp16_weight keeps every weight in two forms. Turn it off, or load the "
            "model with no quantization_config."
        )
    patching.install(_PATCHES)
    kinds = (_Quantize4, _Load4) if settings.load_in_4bit else (_Quantize8, _Load8)
    quantizer.get_quantize_ops = functools.partial(kinds[0], quantizer)
    loading_checks.load_with(quantizer, "deserialize", kinds[1])


class _Quantized(PagedTensor):
    """PEFT and transformers know the subclasses by their names. bitsandbytes' own methods for
    moving would make a new parameter, from memory that this one lacks."""

    to, cpu, cuda = Tensor.to, Tensor.cpu, Tensor.cuda


class Params4bit(_Quantized, bnb.nn.Params4bit):  # type: ignore[misc]
    def rebind(self, storage: Any, view: View) -> None:
        super().rebind(storage, view)
        state = self.quant_state
        if state is not None and state.absmax.device != self.device:
            if isinstance(state.absmax, PagedTensor):
                state.absmax.move_to(self.device)
            state.to(self.device)


class Int8Params(_Quantized, bnb.nn.Int8Params):  # type: ignore[misc]
    CB: Any
    SCB: Any

    def rebind(self, storage: Any, view: View) -> None:
        super().rebind(storage, view)
        if self.CB is not None:
            self.CB, self.SCB = PagedTensor.over(storage, view), self.SCB.to(self.device)


class _Quantize4(stock.Bnb4bitQuantize):
    """Gives the codes and scales that bitsandbytes makes of the whole weight."""

    def convert(self, input_dict: dict[str, Any], model: Any = None, **_: Any) -> dict[str, Any]:
        ((name, value),) = input_dict.items()
        module, values = _layer_and_values(model, name, value)
        runtime, fields = _runtime(), vars(module.weight)
        weight = bnb.nn.Params4bit(torch.empty(0, device=_HOST), requires_grad=False, **fields)
        size_bytes = math.ceil(values.numel() / 2)
        codes = _new(runtime, weight.quant_storage, size_bytes // weight.quant_storage.itemsize, 1)
        scales, begin = [], 0
        for rows in _row_blocks(runtime, values, weight.blocksize):
            part, state = bnb.functional.quantize_4bit(
                rows, blocksize=weight.blocksize, quant_type=weight.quant_type
            )
            scales.append(state.absmax)
            storage_of(codes).fill(View.flat(torch.uint8, part.numel(), begin), part.view(-1).cpu())
            begin += part.numel()
        state.absmax, state.shape = torch.cat(scales), values.shape
        if weight.compress_statistics:
            state.offset, state.nested = state.absmax.mean(), True
            centred = state.absmax - state.offset
            state.absmax, state.state2 = bnb.functional.quantize_blockwise(
                centred, blocksize=_NESTED_BLOCK
            )
        state.to(_HOST)
        state.absmax = _new(runtime, state.absmax.dtype, len(state.absmax)).copy_(state.absmax)
        weight.quant_state = module.quant_state = state
        weight.bnb_quantized = True
        storage_of(codes).fingerprint = _fingerprint_of(value)
        return {name: _paged(weight, codes, Params4bit, module)}


class _Load4(stock.Bnb4bitDeserialize):
    def convert(self, input_dict: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        if len(input_dict) == 1:  # a weight that is not quantized
            return input_dict
        given = {key: _only(value) for key, value in input_dict.items()}
        codes = _settled(given.pop("weight"))
        given = {k: _settled(v) if k == "weight.absmax" else _plain(v) for k, v in given.items()}
        given["weight"] = torch.empty(0, dtype=codes.dtype, device=_HOST)
        weight = super().convert(given, **kwargs)["weight"]
        return {"weight": _paged(weight, codes, Params4bit, weight.module)}


class _Quantize8(stock.Bnb8bitQuantize):
    def convert(self, input_dict: dict[str, Any], model: Any = None, **_: Any) -> dict[str, Any]:
        ((name, value),) = input_dict.items()
        module, values = _layer_and_values(model, name, value)
        codes, scales, begin = _new(runtime := _runtime(), torch.int8, *values.shape), [], 0
        for rows in _row_blocks(runtime, values, 1):
            part, row_scales, _ = bnb.functional.int8_vectorwise_quant(rows.half())
            scales.append(row_scales.cpu())
            storage_of(codes).fill(View.flat(torch.int8, part.numel(), begin), part.view(-1).cpu())
            begin += part.numel()
        storage_of(codes).fingerprint = _fingerprint_of(value)
        return {name: _int8_weight(codes, torch.cat(scales), module)}


class _Load8(stock.Bnb8bitDeserialize):
    def convert(
        self, input_dict: dict[str, Any], model: Any = None, full_layer_name: str = "", **_: Any
    ) -> dict[str, Any]:
        if len(input_dict) == 1:
            return input_dict
        module = model.get_submodule(full_layer_name.rpartition(".")[0])
        codes, scales = _settled(_only(input_dict["weight"])), _plain(_only(input_dict["SCB"]))
        return {"weight": _int8_weight(codes, scales, module)}


def _int8_weight(codes: PagedTensor, scales: Tensor, module: Any) -> Tensor:
    empty = torch.empty(0, dtype=torch.int8, device=_HOST)
    weight = bnb.nn.Int8Params(empty, requires_grad=False, CB=codes, SCB=scales)
    return _paged(weight, codes, Int8Params, module)


def _paged(weight: Tensor, codes: PagedTensor, kind: type, module: Any) -> Tensor:
    become_paged(weight, storage_of(codes), View.of(codes), has_its_values=False, kind=kind)
    # In evaluation the layer would rewrite all of its weight, in a layout for some CPUs.
    module.support_avx512bf16_for_cpu = False
    module._is_hf_initialized = True
    return weight


def _layer_and_values(model: Any, name: str, value: Any) -> tuple[Any, Tensor]:
    module, values = model.get_submodule(name.rpartition(".")[0]), _only(value)
    if issubclass(module.source_cls, Conv1D):
        values = _plain(values).T
    if values.shape != (wanted := (module.out_features, module.in_features)):
        raise ValueError(
            f"{name} is {tuple(values.shape)} in the files, and {wanted} in the model."
        )
    return module, values


def _row_blocks(runtime: Runtime, values: Tensor, multiple: int) -> Iterator[Tensor]:
    """On the device. Each but the last has a multiple of so many elements."""
    most = _HOST_ELEMENTS if runtime.device.is_host else _GPU_ELEMENTS
    unit = multiple // math.gcd(values.shape[1], multiple)
    for rows in values.split(max(1, most // (unit * values.shape[1])) * unit):
        yield _plain(rows).contiguous().to(runtime.device.torch_device)


def _new(runtime: Runtime, dtype: torch.dtype, *shape: int) -> PagedTensor:
    view = View(dtype, shape, ()).row_major()
    return PagedTensor.over(tiles.new_weight(runtime, view, _HOST), view)


def _settled(tensor: Any) -> Any:
    if not in_place.is_unread(tensor):
        return _new(_runtime(), tensor.dtype, *tensor.shape).copy_(tensor)
    in_place.settle(_runtime(), tensor, tensor.dtype)
    return tensor


def _runtime() -> Runtime:
    """The layers were announced at their full size, so no disk space is reserved ahead."""
    return current_job().builders[-1].begin_loading(is_borrowed=True)


def _fingerprint_of(value: Any) -> str | None:
    return in_place.fingerprint_of(_only(value))


def _only(value: Any) -> Tensor:
    return value[0] if isinstance(value, list) else value


def _plain(tensor: Tensor) -> Tensor:
    return tensor.to_plain() if isinstance(tensor, PagedTensor) else tensor
