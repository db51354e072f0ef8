"""The checks that need no PyTorch, which takes seconds to import, and then the job itself."""

import os

from overspill import ConfigError
from overspill.finetune import team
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
        contents = survey(options.data)

    from overspill.finetune.tuning import tune

    tune(options, config, contents, output, report)


def _check_model_folder(name: str) -> None:
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            raise ConfigError(f"{name} has no config.json. Give a folder that holds a model.")
    elif os.path.exists(name):
        raise ConfigError(f"{name} is a file. Give the model's folder, or its name on the hub.")
    elif name.startswith(("/", ".")) or name.count("/") > 1:
        raise ConfigError(
            f"There is no folder {name}. Give a model's folder or its name on the hub."
        )
