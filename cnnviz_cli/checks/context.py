"""What a check is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar, cast

from cnnviz_cli.checks.scored import Scored
from cnnviz_cli.checks.store import PictureCache
from cnnviz_cli.checks.study import SAMPLE, Study, study_classes
from cnnviz_cli.images.find import Found
from cnnviz_cli.running.session import Session
from cnnviz_cli.support.arrays import Size

Made = TypeVar("Made")


@dataclass(frozen=True)
class Context:
    """The model and pictures under audit.

    Attributes:
        scored: The held-out pictures with their truth, the model and its logits.
        cache: Keeps an array for each picture between runs and shards.
        training: The training pictures, from --train or the set's own split. They may be none.
        sample: The most pictures to search for marks.
        resized: Opens the model for another input size, if the user had to choose one.
    """

    scored: Scored
    cache: PictureCache
    training: Sequence[Found] = ()
    sample: int = SAMPLE
    resized: Callable[[Size], Session] | None = None
    _made: dict[object, Any] = field(default_factory=dict, init=False)

    def once(self, function: Callable[["Context"], Made]) -> Made:
        """Return `function(self)`, which runs only for the first check that asks."""
        if function not in self._made:
            self._made[function] = function(self)
        return cast(Made, self._made[function])

    @cached_property
    def studies(self) -> list[Study]:
        """Each class's maps and marks. The page shows the maps, so they are made only once."""
        return [] if self.scored.kind == "regression" else study_classes(self.scored, self.sample)
