"""Where a Keras output's logits are, and which loss it was trained with."""

import json
from typing import Any

from cnnviz_cli.runtime.keras.graph import RESHAPES, before, sources


def logits_tensor(output: Any) -> Any:
    """The logits of an output that ends in a squashing."""
    return sources(before(output, RESHAPES))[0]


def loss_of(loss: Any, name: str, position: int) -> str:
    """One output's share of what `compile` was given, as lower-case text."""
    if isinstance(loss, dict) and loss.get("class_name") == "__tuple__":
        loss = loss["config"]["value"]
    if isinstance(loss, dict) and "class_name" not in loss:
        loss = loss.get(name)
    elif isinstance(loss, list):
        loss = loss[position] if position < len(loss) else None
    return json.dumps(loss).lower()
