"""Fills in HTML templates, escaping users' text, and makes the page of `cnnviz report`."""

import base64
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from cnnviz_cli.explain.faithfulness import gain, verdict
from cnnviz_cli.render.colours import css_gradient
from cnnviz_cli.render.heatmaps import Style
from cnnviz_cli.store.records import Record, results_in
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import counted, printable, score_text


def render(name: str, **values: object) -> Iterator[bytes]:
    """Fills in a template at this path in cnnviz_cli, and yields the page in pieces of UTF-8."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return map(str.encode, environment.get_template(name).generate(values))


REPORT_MARK = b'<meta name="generator" content="cnnviz">'
# The pictures share this many pixels, so that a page of a thousand can still be sent by email.
PIXEL_BUDGET = 100_000_000
SMALLEST_PIXELS, LARGEST_PIXELS = 240 * 240, 1800 * 1800


@dataclass(frozen=True)
class Card:
    """One result as the page shows it."""

    file: str
    command: str
    title: str
    facts: list[tuple[str, str]]
    flags: list[str]
    classes: list[str]
    probability: float | None
    faithfulness: float | None
    jpeg: str
    key: str | None  # its colour map, as a CSS gradient


def card(file: str, record: Record, picture: Image.Image, among: int) -> Card:
    """Makes the card of a stored file. `among` is how many cards share the page."""
    results = results_in(record) if record["command"] == "gradcam" else []
    facts = [("class", _class_text(result, len(results) > 1)) for result in results]
    scores = [result["faithfulness"] for result in results if "faithfulness" in result]
    facts += [("faithfulness", verdict(score)) for score in scores]
    flags = ["empty map"] if any(result["empty"] for result in results) else []
    classes = classes_in(record)
    title, dead = record.get("image"), 0
    if record["product"] == "overview":
        facts.append(("overview", counted(len(record["stages"]), "stage")))
    elif record["command"] == "activations":
        if record["dead_channels"]:
            flags.append(f"{len(record['dead_channels'])} silent")
        facts.append(("channels", f"{len(record['page_channels'])} of {record['shape'][-1]}"))
    elif record["command"] == "filters":
        dead = sum(tile["dead"] for tile in record["filters"])
        title = ", ".join(classes) or counted(len(record["filters"]), "filter")
    elif record["command"] == "why":
        facts.append(("answer", record["summary"][0]))
    elif record["command"] == "concepts":
        title = classes[0]
        facts.append(("concepts", ", ".join(f"{x['share']:.0%}" for x in record["concepts"])))
    elif record["command"] == "check":
        flags.append("broken" if record["product"] == "broken" else "failed")
        kind = "failure" if record["product"] == "failure" else "change"
        facts += [(kind, change) for change in record.get("changes", [])]
    if dead:
        flags.append(f"{dead} dead")
    if record.get("weights") == "random":
        flags.append("random weights")
    if "empty map" in flags:
        facts.append(("empty", "No place in the picture speaks for this class."))
    facts += [(key, record[key]) for key in ("layer", "method", "model") if record.get(key)]
    if len({result["method"] for result in results}) > 1:
        facts.remove(("method", record["method"]))
    return Card(
        file,
        record["command"],
        str(title),
        facts,
        flags,
        classes,
        results[0]["class"]["probability"] if results else None,
        gain(scores[0]) if scores else None,
        _jpeg(picture, among),
        _colour_key(record),
    )


def _colour_key(record: Record) -> str | None:
    """Returns the gradient of a result's colour map, or None where it has no setting for one."""
    if record["command"] in ("filters", "why", "concepts"):
        return None
    try:
        return css_gradient(record["settings"].get("colormap") or Style().colormap)
    except CnnvizError:  # a colour map that only the program which drew it had
        return None


def classes_in(record: Record) -> list[str]:
    named = [result["class"] for result in results_in(record) if "class" in result]
    named += record.get("filters", [])
    return list(dict.fromkeys(entry["label"] for entry in named if "label" in entry))


def page(title: str, classes: Iterable[str], cards: Iterable[Card]) -> Iterator[bytes]:
    """Yields the page in pieces, so that only a few cards are in memory at once."""
    numbers = {label: n for n, label in enumerate(sorted(sorted(classes), key=str.casefold))}
    return render("render/report.html", title=title, cards=cards, class_numbers=numbers)


def _class_text(result: Record, with_method: bool) -> str:
    entry = result["class"]
    method = f", {result['method']}" if with_method else ""
    method += f", versus {result['versus']['label']}" if "versus" in result else ""
    score = score_text(entry["probability"], entry["logit"])
    return f"{entry['label']} ({entry['index']}), {score}{method}"


def _jpeg(picture: Image.Image, among: int) -> str:
    allowed = min(max(PIXEL_BUDGET // among, SMALLEST_PIXELS), LARGEST_PIXELS)
    factor = (allowed / (picture.width * picture.height)) ** 0.5
    picture.thumbnail((max(1, picture.width * factor), max(1, picture.height * factor)))
    buffer = io.BytesIO()
    picture.convert("RGB").save(buffer, "JPEG", quality=72, optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()
