"""Building a hub folder's network with the library that saved it."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from cnnviz_cli.models import hub_folders
from cnnviz_cli.models.hub import forbid_telemetry
from cnnviz_cli.models.source import Source
from cnnviz_cli.support.errors import CnnvizError, brief


def load(source: Source) -> Any:
    assert source.path
    forbid_telemetry()
    config_path, *files = hub_folders.files_in(source.path, source.name)
    config = hub_folders.read_config(config_path, source.name)
    weights = [file for file in files if file.suffix == ".safetensors"]
    for file in weights:
        try:
            safe_open(file, "pt")
        except SafetensorError as error:
            with file.open("rb") as content:
                if content.read(64).startswith(b"version https://git-lfs"):
                    raise CnnvizError(
                        f"{file} is a Git LFS pointer. Run `git lfs pull`."
                    ) from error
            raise CnnvizError(
                f"{file} is truncated or damaged ({brief(error)}). Delete it and fetch it again."
            ) from error
    library = "timm" if hub_folders.is_timm(config) else "transformers"
    try:
        with torch.random.fork_rng([]):  # layers start random, and a caller's seed must hold
            module = (
                _timm(config, weights[0]) if library == "timm" else _transformers(config, weights)
            )
    except Exception as error:  # they raise every kind
        cause = brief(ValueError(" ".join(str(error).split())))  # PyTorch's is on a second line
        raise CnnvizError(f"{library} cannot load {source.name}: {cause}.") from error
    return module.float().eval().requires_grad_(False)


def _timm(saved: dict[str, Any], weights: Path) -> Any:
    import timm

    # Left to itself, it would take a pickle from the folder too.
    only = {"source": None, "file": str(weights), "custom_load": False}
    module = timm.create_model(f"local-dir:{weights.parent}", True, pretrained_cfg_overlay=only)
    count = saved.get("num_classes", module.pretrained_cfg["num_classes"])
    if module.num_classes != count:  # it has put a random head in the place of the saved one
        raise ValueError(f"its config has both {count} and {module.num_classes} classes")
    return module


def _transformers(saved: dict[str, Any], weights: list[Path]) -> Any:
    """From values, not from the folder, in which a config can name other files and remote code."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    transformers.logging.disable_progress_bar()
    if saved.get("quantization_config"):
        raise ValueError("its weights are quantised")
    if saved["model_type"] not in transformers.CONFIG_MAPPING:
        raise ValueError(f"it knows no model type '{saved['model_type']}'")
    config = transformers.CONFIG_MAPPING[saved["model_type"]].from_dict(saved)
    name = hub_folders.architecture(saved)
    kind = getattr(
        transformers, name or MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES[config.model_type]
    )
    module, found = kind.from_pretrained(
        None,
        config=config,
        state_dict={key: value for file in weights for key, value in load_file(file).items()},
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # It would fill these with random numbers. A backbone's pooler feeds nothing that is shown.
    wrong = [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]
    if lacking := sorted(key for key in wrong if not key.startswith("pooler.")):
        raise ValueError(f"its weights do not fit its config, at {lacking[0]}")
    return module
