"""What a check returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cnnviz_cli.images.find import Found
from cnnviz_cli.output.audit.exhibits import Exhibit
from cnnviz_cli.output.audit.record import Status


@dataclass(frozen=True)
class Finding:
    """The result of one check. The terminal, page, record, CSV, JUnit and gate all show it.

    Attributes:
        status: `problem` was shown by experiment or is certain. `caution` is worth a look.
            `clear` holds only for what the summary says was tried. `not_run` says nothing.
        summary: One or two plain sentences with the numbers. If not run, the reason.
        advice: What to do next. If not run, what would let it run.
        fields: Added to the audit's record. Any `Found` in them is written as its name.
        flagged: A few words for each picture concerned, the clearest first. They fill the check's
            column of the CSV, and a failing gate draws the first few.
        exhibits: Tables and strips of pictures, for the page.
    """

    status: Status
    summary: str
    advice: str = ""
    fields: Mapping[str, Any] = field(default_factory=dict)
    flagged: Mapping[Found, str] = field(default_factory=dict)
    exhibits: Sequence[Exhibit] = ()
