"""The device's operators and storages, once PyTorch has been imported."""

import types

import torch

from fake_cuda import native, recurrent
from fake_cuda.native import library

_aten = torch.library.Library("aten", "IMPL")


def install():
    library.fake_cuda_install_operators()
    library.fake_cuda_install_collectives()
    _cover_what_only_cuda_takes()
    recurrent.install(_aten)
    torch.backends.cudnn.m.is_acceptable = lambda tensor: tensor.is_cuda
    _cover_storages()
    torch.cuda._device_count_nvml = lambda: library.fake_cuda_device_count()
    torch.cuda._get_device_properties = _properties
    torch.cuda._lazy_call(_make_default_generators)


def _properties(index):
    return types.SimpleNamespace(
        name="Fake GPU",
        uuid=f"fake-{index}",
        major=9,
        minor=0,
        total_memory=torch.cuda.mem_get_info(index)[1],
        multi_processor_count=4,
        memory_clock_rate=10**6,
        memory_bus_width=64,
    )


def _make_default_generators():
    devices = range(library.fake_cuda_device_count())
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in devices)


def _cover_storages():
    """These two call PyTorch's CUDA allocator directly, or are compiled out."""
    base = torch._C.StorageBase

    def new(cls, *arguments, device=None):
        if device is not None and torch.device(device).type == "cuda":
            return torch.empty(
                *arguments or [0], dtype=torch.uint8, device=device
            ).untyped_storage()
        return base.__new__(cls, *arguments, **({} if device is None else {"device": device}))

    def resize_(storage, size_bytes):
        if not storage.is_cuda:
            return base.resize_(storage, size_bytes)
        if not storage.resizable():
            raise RuntimeError("Trying to resize storage that is not resizable")
        native.resize_storage(storage._cdata, size_bytes)
        return storage

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = new, resize_


def _cover_what_only_cuda_takes():
    def histc(values, bins=100, min=0, max=0):  # of integers too
        places = ((values - min) * bins / (max - min)).long().clamp(max=bins - 1).flatten()
        inside = ((values >= min) & (values <= max)).flatten().to(values.dtype)
        return values.new_zeros(bins).index_add_(0, places.clamp(min=0), inside)

    def attention(query, key, value, attn_mask=None, *rest, **options):  # asks no hardware
        if attn_mask is not None and attn_mask.dtype is torch.bool:
            attn_mask = torch.where(attn_mask, 0, -torch.inf).to(query.dtype)
        plain = torch.ops.aten._scaled_dot_product_attention_math
        return plain(query, key, value, attn_mask, *rest, **options)[0]

    def rms_norm(*arguments):  # only CUDA has the fused one's backward pass
        made_of_others = torch._C.DispatchKey.CompositeImplicitAutograd
        return torch.ops.aten._fused_rms_norm.default._op_dk(made_of_others, *arguments)

    _aten.impl("histc", histc, "CUDA")
    _aten.impl("_fused_rms_norm", rms_norm, "AutogradCUDA")
    for key in ("AutogradCUDA", "CUDA"):
        _aten.impl("softmax.int", _widening(torch._softmax), key)
        _aten.impl("log_softmax.int", _widening(torch._log_softmax), key)
        _aten.impl("scaled_dot_product_attention", attention, key)


def _widening(kernel):
    """CUDA's softmax takes 16 bits and gives 32, which the CPU's cannot."""
    return lambda values, dim, dtype=None: kernel(values.to(dtype or values.dtype), dim, False)
