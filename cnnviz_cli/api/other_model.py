"""Opens the model given as `--against`, as a lens of its own."""

from contextlib import suppress
from typing import Any

from cnnviz_cli.api.lens import Lens
from cnnviz_cli.audit.comparison import OtherModel, Pipeline
from cnnviz_cli.options.declaration import fields_of
from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.options.review import ReviewOptions
from cnnviz_cli.options.settings import read_settings
from cnnviz_cli.running.references import with_likeness
from cnnviz_cli.running.session import Session, input_settings, pipeline_text
from cnnviz_cli.runtime.opening import is_checkpoint
from cnnviz_cli.support.errors import CnnvizError

# These are about the machine, the picture files and the measure, and say nothing of a model.
SHARED = {"model", "runtime", "fast", "offline", "device", "range", "frames", "min_score", "iou"}
SCALING = ("preprocess", "mean", "std")
PIPELINE = (*SCALING, "fit", "crop", "loader", "transform")


def open_other(lens: Lens, options: ReviewOptions) -> OtherModel | None:
    """Opens the other model with its own pipeline, with the first model's, or with each.

    Args:
        lens: The first model, with the options that the user gave for it.
        options: The command's options. A Lens given as `against` is taken as it is.
    """
    own: dict[str, Any] = {}
    threshold = None
    if options.against_config:
        settings = read_settings(options.against_config)
        own = settings.defaults(ModelOptions, {})
        threshold = settings.defaults(type(options), {}).get("threshold")
    model = own.pop("model", None) if options.against is None else options.against
    own.pop("model", None)
    if model is None:
        if options.against_preprocess or options.against_code or options.against_config:
            raise CnnvizError(
                "--against-config, --against-preprocess and --against-code need --against."
            )
        return None
    if isinstance(model, Lens):
        return OtherModel([_pipeline(model.session, "its own")])
    if options.against_preprocess:
        own |= {**dict.fromkeys(SCALING), "preprocess": options.against_preprocess}
    if options.against_code:
        own["code"] = options.against_code
    try:
        if options.against_config:
            pipeline = _pipeline(_opened(lens, model, own), "its own")
            return OtherModel([pipeline._replace(threshold=threshold)], stands_alone=True)
        return OtherModel(_pipelines(lens, model, own))
    except CnnvizError as error:
        raise CnnvizError(
            f"--against: {error}\nFor this model, such options go in the file of --against-config."
        ) from error


def _pipelines(lens: Lens, model: Any, own: dict[str, Any]) -> list[Pipeline]:
    """A pipeline is never made of parts of both, since a crop and a scaling belong together."""
    first, session = lens.options, lens.session
    size = tuple(session.model.description.input_size.as_typed)
    offers = {"arch": first.arch, "input_size": size}
    while True:
        try:
            alone = _opened(lens, model, own)
            break
        except CnnvizError as error:  # it may not open without something that the first model has
            asked = [k for k in offers if k not in own and f"--{k.replace('_', '-')}" in str(error)]
            if not (given := {name: offers[name] for name in asked if offers[name]}):
                raise
            own = own | given
    head, config = alone.model.optional_head, alone.model.description.config
    if first.head and len(alone.model.description.heads) > 1:
        own["head"] = first.head
    if first.output and (
        head is None or config.output_doubt or head.kind in ("values", "features")
    ):
        own["output"] = first.output
    if own.keys() & {"head", "output"}:
        alone = alone.with_choices(chosen_head=own.get("head"), chosen_output=own.get("output"))
    whole = {name: getattr(first, name) for name in PIPELINE} | own
    shared = alone
    if any(getattr(first, name) for name in PIPELINE):
        shared = _opened(lens, model, whole)
    if first.input_size and tuple(shared.model.description.input_size.as_typed) != size:
        with suppress(CnnvizError):  # its size is fixed
            shared = _opened(lens, model, whole | {"input_size": size})

    def pipeline(fed: Session, whose: str) -> Pipeline:
        """Another encoder gets the first one's phrases or pictures as its classes."""
        is_encoder = (first.prompt or first.like) and not (head and head.has_probabilities)
        return _pipeline(with_likeness(fed, first) if is_encoder else fed, whose)

    pipelines = []
    # A bare checkpoint states no pipeline. It has only the defaults of its architecture.
    if shared is alone or "scaling" in config.stated or not is_checkpoint(model, own.get("arch")):
        with suppress(CnnvizError):  # it does not say how its pixels are scaled
            pipelines.append(pipeline(alone, "its own"))
    if not pipelines:
        return [pipeline(shared, "the first model's")]
    with suppress(CnnvizError):  # such as a scaling for colour, and a grey model
        if input_settings(shared) != input_settings(alone):
            pipelines.append(pipeline(shared, "the first model's"))
    return pipelines


def _opened(lens: Lens, model: Any, options: dict[str, Any]) -> Session:
    defaults = {n: field.default for n, field in fields_of(ModelOptions).items() if n not in SHARED}
    return lens.beside(model, **defaults | options).session


def _pipeline(session: Session, whose: str) -> Pipeline:
    return Pipeline(session, f"is fed by {whose} pipeline: {pipeline_text(session)}.")
