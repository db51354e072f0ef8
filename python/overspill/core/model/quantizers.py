"""Has transformers' quantizers leave a model's weights packed, in the store or in their files."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from overspill import _native
from overspill.base import extras

BITSANDBYTES = "bitsandbytes"
_DECODED = ("fp8", "mxfp4")
_LEAST_FOR_DECODED = (5, 17)


def method_of(settings: Any) -> str | None:
    """The name of the format of a `quantization_config`, which may be a dict."""
    if not settings:
        return None
    fields = settings if isinstance(settings, dict) else vars(settings)
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        return BITSANDBYTES
    method = fields.get("quant_method")
    return str(getattr(method, "value", method))


def settings_of(model_config: Any) -> Any:
    configs = (model_config, model_config.get_text_config(decoder=True))
    return next(filter(None, (getattr(x, "quantization_config", None) for x in configs)), None)


def require_readable(method: str | None, *, is_saved_so: bool = True) -> None:
    if method == BITSANDBYTES:
        extras.require(BITSANDBYTES, "A model in NF4 or int8")
    if method in _DECODED and not is_saved_so:
        raise _native.ConfigError(
            f"Overspill reads models that were saved in {method}, but cannot quantize to it. "
            "Use BitsAndBytesConfig, or no quantization_config."
        )
    if method in _DECODED and _release_of_transformers() < _LEAST_FOR_DECODED:
        raise _native.ConfigError(
            f"A model in {method} needs a newer transformers. Run `pip install "
            f"'transformers>={'.'.join(map(str, _LEAST_FOR_DECODED))}'`."
        )
    if method not in (None, BITSANDBYTES, *_DECODED):
        raise _native.ConfigError(
            f"Overspill cannot read weights in the {method} format. It reads NF4 and int8 from "
            "bitsandbytes, block FP8 and MXFP4. Use the model that this one was made from."
        )


def _release_of_transformers() -> tuple[int, ...]:
    return tuple(map(int, importlib.import_module("transformers").__version__.split(".")[:2]))


def keeping_packed(get_quantizer: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps transformers' `get_hf_quantizer`."""

    @functools.wraps(get_quantizer)
    def get(config: Any, asked: Any, *args: Any, **kwargs: Any) -> Any:
        saved = settings_of(config)
        method = method_of(saved or asked)
        if method is None or kwargs.get("gguf_file") or any(isinstance(x, str) for x in args):
            return get_quantizer(config, asked, *args, **kwargs)  # GGUF is decoded as it loads
        require_readable(method, is_saved_so=bool(saved))
        if method in _DECODED:
            # The model is then an ordinary one, whose weights are decoded wherever they are used.
            fields = saved if isinstance(saved, dict) else saved.to_dict()
            config.quantization_config, asked = {**fields, "dequantize": True}, None
        quantizer, config, _ = get_quantizer(config, asked, *args, **kwargs)
        name = "bitsandbytes_weights" if method == BITSANDBYTES else "block_formats"
        importlib.import_module(f"{__package__}.{name}").take_over(quantizer)
        return quantizer, config, None

    return get
