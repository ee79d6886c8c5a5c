"""The settings that shape a model's scores, as records store them."""

from cnnviz_cli import __version__
from cnnviz_cli.models.model import Model
from cnnviz_cli.running.session import Session
from cnnviz_cli.store.records import Record


def input_settings(session: Session) -> Record:
    """Everything that shapes a score, except the model and the picture."""
    return {
        "version": __version__,
        "input_size": list(session.model.description.input_size),
        "preprocess": session.model.preprocess,
        "fit": session.fit,
        "loader": session.loader,
        "range": session.value_range and list(session.value_range),
        **({"fast": True} if session.probe.fast else {}),
        **({"inputs": session.model.source.stored_inputs} if session.model.source.inputs else {}),
        **_own_pipeline(session),
        **_picking(session.model),
    }


def _picking(model: Model) -> Record:
    """`--min-score` and `--iou`, for a detector."""
    if not any(head.detector for head in model.description.heads):
        return {}
    return {"min_score": model.min_score, "iou": model.chosen_iou}


def _own_pipeline(session: Session) -> Record:
    """`--mean`, `--std`, `--crop` and `--transform`, as far as they are in force."""
    model, settings = session.model, Record()
    if model.preprocess == "custom" and model.chosen_mean_std:
        settings |= {key: list(values) for key, values in model.chosen_mean_std._asdict().items()}
    if session.fit == "crop" and model.chosen_crop:
        settings["crop"] = model.chosen_crop
    if model.transform:
        settings["transform"] = model.transform.stored
    return settings


def pipeline_text(session: Session) -> str:
    """How pictures are fed, as the options that would say so."""
    settings, model = input_settings(session), session.model
    if model.preprocess == "custom":
        del settings["preprocess"]
    if model.transform:
        settings["transform"] = model.transform.name
    names = ("loader", "range", "transform", "fit", "crop", "preprocess", "mean", "std")
    options = [
        f"{name} {','.join(map('{:g}'.format, value)) if isinstance(value, list) else value}"
        for name in names
        if (value := settings.get(name))
    ]
    return ", ".join([f"size {model.description.input_size}", *options])
