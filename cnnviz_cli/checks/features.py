"""The pictures as the model's feature maps see them, which `labels` and `slices` share."""

from collections.abc import Sequence

import numpy as np

from cnnviz_cli.checks.context import Context
from cnnviz_cli.checks.scored import pooled_features
from cnnviz_cli.images.find import Found
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.support.arrays import Floats


def features_of(context: Context, rows: Sequence[int]) -> Floats:
    """Return rows × features. The model runs only on pictures that have none yet."""
    scored, session, known = context.scored, context.scored.session, context.once(_known)
    layers = cam_layers(session.model, None)
    missing = [row for row in rows if scored.images[row] not in known]

    def work(row: int) -> Floats:
        return pooled_features(session.probe.forward(scored.photo(row).pixels, layers))

    for row, made in zip(
        missing, session.map("describing", work, missing, len(missing)), strict=True
    ):
        known[scored.images[row]] = made
    return np.stack([known[scored.images[row]] for row in rows])


def _known(context: Context) -> dict[Found, Floats]:
    return dict(context.scored.features)
