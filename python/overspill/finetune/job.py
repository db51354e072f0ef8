"""The checks that need no PyTorch, which takes seconds to import, and then the job itself."""

import os

from overspill import ConfigError
from overspill.finetune import team
from overspill.finetune.console import warn
from overspill.finetune.data_file import survey
from overspill.finetune.options import Options
from overspill.finetune.output import Output
from overspill.finetune.report import Report
from overspill.finetune.settings import resolve_config


def finetune(options: Options, report: Report) -> None:
    """Raises ConfigError for bad input, and another overspill.Error if the job fails."""
    with team.agreed():
        config = resolve_config(options)
    team.join(config)
    with team.agreed():
        output = Output(options.output) if team.is_first() else None
        _check_model_folder(options.model)
        _check_base_is_kept(options)
        contents = survey(options.data)
    for doubt in contents.doubts:
        warn(doubt)

    from overspill.finetune.tuning import tune

    tune(options, config, contents, output, report)


def _check_base_is_kept(options: Options) -> None:
    if options.lora and os.path.realpath(options.model) == os.path.realpath(options.output):
        raise ConfigError(
            f"The adapter needs its base model, which saving into {options.output} would replace. "
            "Give --output another folder."
        )


def _check_model_folder(name: str) -> None:
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            is_adapter = os.path.isfile(os.path.join(name, "adapter_config.json"))
            wanted = "the merged model, not its adapter" if is_adapter else "a model"
            raise ConfigError(f"{name} has no config.json. Give a folder that holds {wanted}.")
    elif os.path.exists(name):
        raise ConfigError(f"{name} is a file. Give the model's folder, or its name on the hub.")
    elif name.startswith(("/", ".")) or name.count("/") > 1:
        raise ConfigError(
            f"There is no folder {name}. Give a model's folder or its name on the hub."
        )
