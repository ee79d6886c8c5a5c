"""The checks show the model many of the same pictures, so an audit remembers its answers."""

import hashlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace

import numpy as np

from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.running.session import Session
from cnnviz_cli.runtime.probe import Pass, Probe
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.tasks.task import Focus

PASS_BYTES, LOGIT_BYTES = 96 << 20, 16 << 20
ENTRY_BYTES = 1000  # about what a key and its arrays take besides their values
NO_PIXELS = np.empty(0, np.float32)


@dataclass
class _Memory:
    passes: dict[Hashable, Pass] = field(default_factory=dict)
    logits: dict[Hashable, Floats] = field(default_factory=dict)
    pass_bytes: int = 0
    logit_bytes: int = 0


class RememberingProbe(Probe):
    """Runs the same pixels only once, until its memory is full. Its copies share that memory."""

    def __init__(self, probe: Probe) -> None:
        vars(self).update(vars(probe))
        self._memory = _Memory()

    def forward(self, pixels: Floats, layers: Sequence[LayerInfo]) -> Pass:
        memory, key = self._memory, self._key(pixels)
        whole = key, *(layer.name for layer in layers)
        if known := memory.passes.get(whole):
            return replace(known, pixels=pixels)
        done = super().forward(pixels, layers)
        self._keep(key, done.logits)
        size = ENTRY_BYTES + sum(values.nbytes for values in (*done.maps, done.raw))
        if memory.pass_bytes + size <= PASS_BYTES:
            memory.pass_bytes += size
            memory.passes[whole] = replace(done, pixels=NO_PIXELS)
        return done

    def logits(self, images: Iterable[Floats], layers: Sequence[LayerInfo] | None = None) -> Floats:
        keys, found, new = list[Hashable](), dict[Hashable, Floats](), dict[Hashable, None]()

        def unseen() -> Iterator[Floats]:
            for pixels in images:
                keys.append(key := self._key(pixels))
                if key in self._memory.logits:
                    found[key] = self._memory.logits[key]
                elif key not in new:
                    new[key] = None
                    yield pixels

        waiting = unseen()
        if (first := next(waiting, None)) is not None:
            results = super().logits(itertools.chain([first], waiting), layers)
            for key, logits in zip(new, results, strict=True):
                found[key] = logits
                self._keep(key, logits)
        return np.stack([found[key] for key in keys])

    def focused(self, focus: Focus) -> Probe:
        """Its logits are about one part of the output, so they are not remembered."""
        return Probe(self.model, self.backend, self.fast).focused(focus)

    def _key(self, pixels: Floats) -> Hashable:
        values = np.ascontiguousarray(pixels, np.float32)
        digest = hashlib.sha256(values.data).digest()
        return digest, values.shape, self.model.normalization

    def _keep(self, key: Hashable, logits: Floats) -> None:
        if self._memory.logit_bytes < LOGIT_BYTES:
            self._memory.logit_bytes += ENTRY_BYTES + logits.nbytes
            self._memory.logits[key] = logits


def remembering(session: Session) -> Session:
    """Returns the session with a probe that remembers. Use it for one call only."""
    if not session.has_model:
        return session
    other = copy(session)  # which, unlike `replace`, keeps the notices that were given
    object.__setattr__(other, "probe", RememberingProbe(session.probe))
    return other
