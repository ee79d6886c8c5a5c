"""Opening the model given as `--against`."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

from cnnviz_cli.audit.comparison import Rival
from cnnviz_cli.options.review import ReviewOptions
from cnnviz_cli.runtime.torch.opening import is_checkpoint
from cnnviz_cli.support.errors import CnnvizError

if TYPE_CHECKING:
    from cnnviz_cli.api.lens import Lens
    from cnnviz_cli.models.model import Model

# These are about the machine and the files, and say nothing of a model.
SHARED = {"model", "runtime", "fast", "offline", "device", "trust_model", "range"}
SCALING = ("preprocess", "mean", "std")
FRAMING = ("fit", "crop", "loader", "transform")


def open_rival(lens: "Lens", options: ReviewOptions) -> Rival | None:
    """Open the other model. It borrows an option of the first only where it states nothing itself.

    Args:
        lens: The first model, with the options that the user gave for it.
        options: The command's options. A Lens given as `against` is taken as it is.
    """
    if options.against is None:
        if options.against_preprocess or options.against_code:
            raise CnnvizError("--against-preprocess and --against-code need --against.")
        return None
    given = {f.name: getattr(lens.options, f.name) for f in fields(lens.options)}
    own: dict[str, Any] = {f.name: f.default for f in fields(lens.options) if f.name not in SHARED}
    given = {name: given[name] for name in own if given[name] != own[name]}
    own |= {"preprocess": options.against_preprocess, "code": options.against_code}
    borrowed: dict[str, Any] = {}

    def opened(**more: Any) -> "Lens":
        return lens.beside(options.against, **own | borrowed | more)

    while True:
        try:
            rival = opened()
            break
        except CnnvizError as error:  # it may ask for what the first model has
            size = tuple(lens.session.model.description.input_size)
            offers = {"input_size": size, "arch": given.get("arch")}
            asked = [name for name in offers if _flag(name) in str(error) and name not in borrowed]
            if not (offered := {name: offers[name] for name in asked if offers[name]}):
                raise _about_rival(error) from error
            borrowed |= offered

    if rival is not options.against:
        bare_weights = is_checkpoint(options.against, borrowed.get("arch"))
        unstated = _unstated(rival.session.model, bool(options.against_preprocess), bare_weights)
        wanted = {name: given[name] for name in unstated if name in given and name not in borrowed}
        if wanted.get("input_size") == tuple(rival.session.model.description.input_size):
            del wanted["input_size"]
        # A model of a fixed size refuses another, and so has stated its own after all.
        for more in (wanted, {k: value for k, value in wanted.items() if k != "input_size"}):
            try:
                rival = opened(**more) if more else rival
            except CnnvizError as error:
                if "input_size" not in more:
                    raise _about_rival(error) from error
            else:
                borrowed |= more
                break
    model = rival.session.model
    try:
        _ = model.preprocess
    except CnnvizError as error:
        raise _about_rival(error) from error
    flags = ", ".join(map(_flag, borrowed))
    notice = f"{model.source.short_name} borrows {flags} from the first model."
    return Rival(rival.session, (notice,) if borrowed else ())


def _unstated(model: "Model", has_scaling: bool, bare_weights: bool) -> list[str]:
    """The options on which a model's files are silent. A checkpoint has only defaults."""
    config, head = model.description.config, model.optional_head
    names = list[str]()
    try:
        has_scaling = has_scaling or bool(model.preprocess and not bare_weights)
    except CnnvizError:
        has_scaling = False
    if not has_scaling:
        names += SCALING
    if bare_weights or not (config.framing or model.is_teachable_machine or model.source.stock):
        names += [*FRAMING, "input_size"]
    elif model.source.entry:  # the catalogue's size is only a default
        names.append("input_size")
    if len(model.description.heads) > 1:
        names.append("head")
    if head is None or head.kind in ("values", "features"):
        names.append("output")
    return names


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _about_rival(error: CnnvizError) -> CnnvizError:
    message = str(error)
    for flag in ("preprocess", "code"):
        message = message.replace(f"--{flag}", f"--against-{flag}")
    return CnnvizError(message)
