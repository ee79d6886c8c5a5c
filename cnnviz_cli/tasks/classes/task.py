"""Outputs with one number for each class, or for each quantity."""

from cnnviz_cli.models.heads import Head
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.tasks.task import MOST_STORED, Task


class Classes(Task):
    """One class out of several, by a softmax."""

    has_rivals = True

    @staticmethod
    def fits(head: Head) -> bool:
        return head.kind == "softmax"


class Values(Task):
    """A regression's quantities, each of which matters however small it is."""

    @staticmethod
    def fits(head: Head) -> bool:
        return head.kind == "regression"

    def stored_count(self, logits: Floats) -> int:
        return min(len(logits), MOST_STORED)
