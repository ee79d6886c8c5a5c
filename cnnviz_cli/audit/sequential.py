"""Experiments that end as soon as the rest of their sample would not change the outcome.

This is stochastic curtailment (Lan, Simon and Halperin, 1982). An experiment that is given up
reports nothing, so it cannot add a false alarm. One that ends with a finding must also pass Wald's
sequential test, which stays valid however often it is looked at.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from cnnviz_cli.running.session import Session
from cnnviz_cli.support.arrays import Floats

Arm = TypeVar("Arm", bound=Hashable)

HARMFUL = 0.85  # under Wald's alternative, the share of changed answers that change for the worse


def until_settled(
    session: Session,
    label: str,
    arms: Sequence[Arm],
    rows: Sequence[int],
    run: Callable[[int, Sequence[Arm]], Iterable[Any]],
    unsettled: Callable[[dict[Arm, Floats]], Iterable[Arm]],
    passes_each: int = 1,
) -> dict[Arm, Floats]:
    """Tries each arm on the rows in turn, and returns its outcomes on those that it took.

    Workers run a little ahead, and what they did for a settled arm is dropped. So the result does
    not depend on their number.

    Args:
        session: Runs the work.
        label: What the progress bar says.
        arms: The changes to try.
        rows: The pictures.
        run: Gives a row's outcome under each of some arms.
        unsettled: Given the outcomes so far of the arms that are left, names those that go on.
        passes_each: How many passes one outcome takes.
    """
    outcomes: dict[Arm, list[Any]] = {arm: [] for arm in arms}
    left = list(arms)

    def work(row: int) -> dict[Arm, Any]:
        tried = left
        return dict(zip(tried, run(row, tried), strict=True)) if tried else {}

    if arms:
        for result in session.map(label, work, rows, len(rows) * len(arms) * passes_each):
            for arm in left:
                outcomes[arm].append(result[arm])
            if left:
                left = list(unsettled({arm: np.array(outcomes[arm], float) for arm in left}))
    return {arm: np.array(own, float) for arm, own in outcomes.items()}


def forecast(gaps: Floats, weights: Floats, deviations: float) -> tuple[float, float]:
    """The range in which the weighted mean of a whole sample's paired differences will lie.

    Args:
        gaps: From −1 to 1, for the first pictures of the sample, which is in random order.
        weights: For every picture of the sample. They sum to 1.
        deviations: How many standard deviations the range reaches to each side.
    """
    seen, total = len(gaps), len(weights)
    terms = gaps * weights[:seen]
    # One imagined gain and one loss, as heavy as can be: a few pictures that did not change prove
    # little, and still less of a rare class that is yet to come.
    padded = np.append(terms, [-weights.max(), weights.max()])
    middle = terms.sum() + (total - seen) * padded.mean()
    reach = deviations * padded.std() * math.sqrt((total - seen) * (total + 2) / len(padded))
    return float(middle - reach), float(middle + reach)


def wald_p_value(gaps: Floats) -> float:
    """A one-sided p-value that differences are positive only by chance, valid at any stop.

    It is the inverse of the likelihood ratio of their signs (Wald, 1945).
    """
    above, below = int((gaps > 0).sum()), int((gaps < 0).sum())
    return math.exp(min(0, -above * math.log(2 * HARMFUL) - below * math.log(2 - 2 * HARMFUL)))
