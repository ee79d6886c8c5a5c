"""Class activation maps of many pictures from one pass, which leaves the layers on the device."""

from collections.abc import Callable, Sequence

import numpy as np

from cnnviz_cli.explain.cams import cam
from cnnviz_cli.explain.question import Cam, Subject
from cnnviz_cli.images.fit import Levels
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime.jobs import OpenPass
from cnnviz_cli.runtime.probe import Pass, Probe
from cnnviz_cli.support.arrays import Floats

# Given a picture's number in the batch and its logits, gives the targets to explain.
Choose = Callable[[int, Floats], Sequence[Target]]


def subjects_with_cams(
    probe: Probe,
    images: Sequence[Levels],
    layers: Sequence[LayerInfo],
    methods: Sequence[str],
    choose: Choose,
) -> list[Subject | None]:
    """A Subject for each image, which holds its logits and these methods' maps, and nothing else.

    An image for which the model gives NaN or infinity gets None.
    """

    def use(rows: range, opened: OpenPass) -> list[Subject | None]:
        logits = opened.logits
        is_finite = np.asarray(np.isfinite(logits).all(axis=1))
        targets = [choose(row, own) for row, own in zip(rows, np.nan_to_num(logits), strict=True)]
        subjects = [
            Subject(probe, images[row], layers, Pass(images[row], tuple(layers), [], own, own))
            for row, own in zip(rows, logits, strict=True)
        ]
        for subject, own in zip(subjects, targets, strict=True):
            subject.targets = own
        for turn in range(max(map(len, targets))):
            # A picture with fewer targets repeats its last.
            now = [own[min(turn, len(own) - 1)] for own in targets]
            weights = np.array([target.weights(logits.shape[1]) for target in now])
            for branch, pair in enumerate(opened.maps_and_gradients(weights)):
                for method in methods:
                    cells, cancels = map(opened.fetch, cam(method, *pair))
                    is_finite &= np.isfinite(cells).all(axis=(1, 2))
                    flags = np.broadcast_to(cancels, len(now))
                    for subject, target, *found in zip(subjects, now, cells, flags, strict=True):
                        subject.cams[method, target, branch] = Cam(*found)
        return [subject if ok else None for subject, ok in zip(subjects, is_finite, strict=True)]

    return probe.in_batches(images, layers, use)
