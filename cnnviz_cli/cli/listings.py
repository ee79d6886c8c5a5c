"""The commands that only list things."""

from typing import Annotated

import typer

from cnnviz_cli.cli.command import open_lens
from cnnviz_cli.cli.terminal import Terminal, shape_text, show_table
from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.support.errors import CnnvizError, brief


def layers(terminal: Terminal, model: ModelOptions) -> None:
    """List a model's layers."""
    from cnnviz_cli.commands.listings import layers

    show_table(
        terminal,
        layers(open_lens(model, terminal).session.model),
        ["layer", "type", "shape", ""],
        lambda r: [
            r["name"],
            r["type"],
            shape_text(r["shape"]),
            "gradcam's default" if r["default"] else "",
        ],
    )


def models(terminal: Terminal) -> None:
    """List the models that have a name."""
    from cnnviz_cli.commands.listings import models

    show_table(
        terminal,
        models(),
        ["model", "input", "pixels", "weights", ""],
        lambda r: [
            r["name"],
            shape_text(r["input_size"]),
            r["preprocess"],
            r["source"],
            "on disk" if r["downloaded"] else "",
        ],
    )


def classes(
    terminal: Terminal,
    model: ModelOptions,
    word: Annotated[
        str,
        typer.Argument(
            metavar="[WORD]", help="Only those with this in a name.", show_default=False
        ),
    ] = "",
) -> None:
    """List a model's classes."""
    from cnnviz_cli.commands.listings import classes
    from cnnviz_cli.models.catalogue import find_entry
    from cnnviz_cli.models.labels import imagenet_labels

    # A named model's classes are known without its weights.
    is_stock = find_entry(model.model) and not model.labels and model.weights in (None, "random")
    labels = imagenet_labels() if is_stock else open_lens(model, terminal).session.model.labels
    show_table(
        terminal,
        classes(model.model, labels, word),
        ["index", "label", *(["wordnet id", "also"] if labels.wordnet_ids else ["", ""])],
        lambda r: [
            str(r["index"]),
            r["label"],
            r.get("wordnet_id", ""),
            ", ".join(r.get("synonyms", ())),
        ],
    )


def cache_list(terminal: Terminal) -> None:
    """List what is cached, most recently used first."""
    from cnnviz_cli.commands.listings import cache_entries
    from cnnviz_cli.runtime.cache import Cache

    cache = Cache()
    listings = cache.listings()
    show_table(
        terminal,
        cache_entries(listings),
        ["model", "MB", "last used", "content"],
        lambda r: [r["model"], f"{r['bytes'] / 1e6:.1f}", r["last_used"], r["content"]],
    )
    used = sum(listing.size for listing in listings)
    terminal.notice(f"{used / 1e6:.0f} of {cache.limit / 1e6:.0f} MB used in {cache.root}.")


def cache_clear(terminal: Terminal) -> None:
    """Empty the cache. Downloaded weights stay."""
    from cnnviz_cli.commands.listings import cache_entries
    from cnnviz_cli.runtime.cache import Cache

    cache = Cache()
    try:
        removed = cache.clear()
    except OSError as error:
        raise CnnvizError(f"Cannot clear {cache.root}: {brief(error)}.") from error
    terminal.show(cache_entries(removed), lambda r: [f"removed {r['model']}: {r['content']}"])
    terminal.notice(
        f"Freed {sum(listing.size for listing in removed) / 1e6:.0f} MB in {cache.root}."
    )
