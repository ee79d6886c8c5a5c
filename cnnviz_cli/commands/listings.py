"""The records of the commands that list things: `layers`, `models`, `classes` and `cache`."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from cnnviz_cli.models.catalogue import CATALOGUE
from cnnviz_cli.models.labels import Labels
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.source import weights_on_disk
from cnnviz_cli.runtime.cache import Listing
from cnnviz_cli.store.records import Record, new_record
from cnnviz_cli.support.errors import CnnvizError, did_you_mean


def layers(model: Model) -> Iterator[Record]:
    """Yields a record for each layer, and marks those that `gradcam` takes by default."""
    heads = [model.optional_head] if model.optional_head else model.description.heads
    defaults = {name for head in heads for name in head.default_layers}
    for layer in model.description.layers:
        yield {
            **new_record("layers", model.name, model.source.is_random),
            "name": layer.name,
            "type": layer.type,
            "shape": list(layer.shape),
            "default": layer.name in defaults,
        }


def models() -> Iterator[Record]:
    """Yields a record for each model of the catalogue."""
    for entry in CATALOGUE.values():
        yield {
            **new_record("models", entry.name),
            "name": entry.name,
            "input_size": [entry.side, entry.side],
            "preprocess": entry.preprocess,
            "source": f"keras.applications.{entry.application}"
            if entry.application
            else entry.weights,
            "downloaded": weights_on_disk(entry) is not None,
        }


def classes(model: str, labels: Labels, word: str) -> Iterator[Record]:
    """Yields a record for each class with `word` in a name. Raises if there is none."""
    found = labels.search(word)
    if not found:
        raise CnnvizError(
            f"No class of {model} matches '{word}'.{did_you_mean(word, labels.names)}"
        )
    for index in found:
        record = {**new_record("classes", model), "index": index, "label": labels.names[index]}
        if labels.wordnet_ids:
            record |= {
                "wordnet_id": labels.wordnet_ids[index],
                "synonyms": labels.synonyms[index][1:],
            }
        yield record


def cache_entries(listings: Iterable[Listing]) -> Iterator[Record]:
    """Yields a record for each entry of the cache."""
    for listing in listings:
        yield {
            **new_record("cache", listing.model),
            "content": listing.content,
            "bytes": listing.size,
            "last_used": datetime.fromtimestamp(listing.last_used, UTC).isoformat(
                timespec="seconds"
            ),
            "path": str(listing.path),
        }
