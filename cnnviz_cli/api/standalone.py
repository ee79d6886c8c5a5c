"""The commands that need no model: `report`, `models` and `cache`."""

import os
from pathlib import Path

from cnnviz_cli.api.calls import in_python
from cnnviz_cli.commands import listings
from cnnviz_cli.options.looking import ReportOptions
from cnnviz_cli.runtime.cache import Cache
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.errors import ImageError


@in_python
def report(folder: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Gathers a folder of results into one HTML page, and gives the page's path.

    Args:
        folder: An output folder of cnnviz.
        out: The page to write. By default it is `report.html` in that folder.
    """
    from cnnviz_cli.commands.report import report

    *unreadable, record = report(Path(folder), ReportOptions.of(out=out).out)
    if unreadable:
        raise ImageError(f"{unreadable[0]['error']} The report was written without it.")
    return Path(record["outputs"][0])


def list_models() -> list[Record]:
    """Lists the models that have a name, with a record for each."""
    return list(listings.models())


def cache_list() -> list[Record]:
    """Lists the compiled models, the most recently used first."""
    return list(listings.cache_entries(Cache().listings()))


def cache_clear() -> list[Record]:
    """Empties the cache, and lists what it held. Downloaded weights stay."""
    return list(listings.cache_entries(Cache().clear()))
