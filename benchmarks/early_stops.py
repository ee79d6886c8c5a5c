"""How many findings the audit loses by giving experiments up, on simulated answers."""

import numpy as np

from cnnviz_cli.audit import trials
from cnnviz_cli.audit.checks import background, robustness
from cnnviz_cli.audit.sequential import forecast

TRIALS, BY_CHANCE = 1000, 0.02  # that share of the answers changes in each direction anyway
EXPERIMENTS = {
    "background": (background.SAMPLE, background.LEAST_LOSS, trials.DEVIATIONS),
    "outer frame": (background.FRAME_SAMPLE, background.LEAST_FRAME_LOSS, trials.DEVIATIONS),
    "robustness": (robustness.SAMPLE, robustness.LEAST_LOSS, robustness.DEVIATIONS),
}


def pictures_taken(gaps, least, deviations):
    evenly = np.full(len(gaps), 1 / len(gaps))
    counts = range(1, len(gaps))
    return next((n for n in counts if forecast(gaps[:n], evenly, deviations)[1] < least), len(gaps))


def main():
    random = np.random.default_rng(0)
    for name, (count, least, deviations) in EXPERIMENTS.items():
        for loss in (0, 1.5 * least, 2 * least):
            shares = [loss + BY_CHANCE, BY_CHANCE, 1 - loss - 2 * BY_CHANCE]
            samples = random.choice([1.0, -1.0, 0.0], (TRIALS, count), p=shares)
            taken = np.array([pictures_taken(gaps, least, deviations) for gaps in samples])
            reaches = samples.mean(1) >= least
            print(
                f"{name:12} a loss of {loss:5.1%}: {taken.mean():3.0f} of {count} pictures, "
                f"{np.mean(reaches & (taken < count)):.1%} of the trials lose a finding"
            )


if __name__ == "__main__":
    main()
