"""Whether the classes still have the names that a stored result was made with."""

import re
from collections.abc import Iterable
from functools import cache

from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.digests import digest_of

REMEDY = "Put the labels right, or renew the baseline."


class Relabelling:
    def __init__(self, names: tuple[str, ...]) -> None:
        self._names, self._unnamed = names, _unnamed(enumerate(names))
        # Classes that were added at the end leave the earlier ones their names.
        self._starts_with = cache(
            lambda digest: any(digest_of(names[:n]) == digest for n in range(len(names), 0, -1))
        )

    def since(self, result: Record) -> str | None:
        """A sentence, if they differ. A side without labels has no names to differ in."""
        then = {one["index"]: one["label"] for one in [result["class"], *result["predictions"]]}
        if self._unnamed or _unnamed(then.items()):
            return None
        for index, old in then.items():
            if index < len(self._names) and self._names[index] != old:
                return (
                    f"The labels changed: class {index} was {old} in the baseline "
                    f"and is now {self._names[index]}. {REMEDY}"
                )
        # A record names only its likeliest classes; the digest covers the rest.
        if self._starts_with(result["settings"]["labels"]):
            return None
        return f"The labels of other classes changed since the baseline. {REMEDY}"


def _unnamed(names: Iterable[tuple[int, str]]) -> bool:
    return all(re.fullmatch(f"(class|output) {index}", name) for index, name in names)
