"""How the settings that a baseline was made with differ from those of this run."""

from collections.abc import Iterator
from typing import Any

from cnnviz_cli.store.records import Record
from cnnviz_cli.support.errors import CnnvizError

# With another of these the model is shown something else, so there is nothing to compare.
BINDING = ("fit", "loader", "crop", "inputs")
# An export of the same model may rightly need another of these.
SCALING = ("preprocess", "mean", "std", "input_size", "range")
REMEDY = "Check it with the same, or renew the baseline."


def require_comparable(then: Record, now: Record) -> None:
    """Stops the run if the baseline's pictures were read in another way."""
    then = {"loader": now["loader"], **then}  # 0.1 stored none
    differences = list(_differences(then, now, BINDING))
    if ("transform" in then) != ("transform" in now):  # an edited one is a change to be tested
        differences.append("with --transform" if "transform" in then else "without --transform")
    if differences:
        raise CnnvizError(f"The baseline was made {' and '.join(differences)}. {REMEDY}")


def other_scaling(then: Record, now: Record) -> str | None:
    """Returns a sentence that names the scaling settings that differ, or None."""
    differences = " and ".join(_differences(then, now, SCALING))
    return f"The baseline was made {differences}." if differences else None


def _differences(then: Record, now: Record, names: tuple[str, ...]) -> Iterator[str]:
    for name in names:
        old, new = then.get(name), now.get(name)
        if name == "inputs" and old != new:
            yield "with other --input values"
        elif old != new:
            flag = f"--{name.replace('_', '-')}"
            here = f"this run has {_text(new, name)}" if new else "this run has none"
            yield f"with {flag} {_text(old, name)} ({here})" if old else f"without {flag}"


def _text(value: Any, name: str) -> str:
    if isinstance(value, list):
        return ("x" if name == "input_size" else ",").join(f"{number:g}" for number in value)
    return "as the model's config says" if value == "config" else str(value)
