"""Auto classes that load straight into the store, as transformers' do under ZeRO-3."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import transformers

from overspill.config import Config, ConfigSource, load_config
from overspill.core.model.building import building
from overspill.core.model.placement import DTYPES
from overspill.core.ranks.job import current_job, world_size


def announce(owner: Any, config: Config) -> None:
    """While `owner` lives and no other is newer, the Auto classes load models with `config`."""
    job = current_job()
    living = [(other, each) for other, each in job.announced if other() is not None]
    job.announced = [*living, (weakref.ref(owner), config)]


def _current_config() -> Config:
    living = (config for owner, config in reversed(current_job().announced) if owner() is not None)
    return next(living, None) or load_config()


class HfDeepSpeedConfig:
    """Keep this object alive while the model loads."""

    def __init__(self, config_file_or_dict: ConfigSource) -> None:
        announce(self, load_config(config_file_or_dict))


def would_stream() -> bool:
    """Below stage 3 DeepSpeed leaves loading alone, so its scripts may load on one rank only."""
    config = _current_config()
    is_below_stage_3 = config.written("zero_optimization.stage") and config.zero_stage < 3
    return not (is_below_stage_3 and world_size() > 1)


def stream(load: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not would_stream():
        return load(*args, **kwargs)
    config = _current_config()
    if config.precision and not (kwargs.get("dtype") or kwargs.get("torch_dtype")):
        kwargs["dtype"] = DTYPES[config.precision]
    with building(config, dtype=None):
        return load(*args, **kwargs)


def _streaming(load: Any) -> Any:
    return staticmethod(functools.wraps(load)(functools.partial(stream, load)))


@functools.cache
def streaming_auto_class(name: str) -> type:
    stock = getattr(transformers, name)
    loaders = {
        each: _streaming(getattr(stock, each)) for each in ("from_pretrained", "from_config")
    }
    return type(name, (stock,), {**loaders, "__module__": "overspill.hf"})
