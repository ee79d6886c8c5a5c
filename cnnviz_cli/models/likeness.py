"""A fixed cosine head, which makes a classifier of an encoder: of phrases, or of pictures."""

from dataclasses import dataclass, replace

import numpy as np

from cnnviz_cli.models.heads import Head, HeadKind
from cnnviz_cli.support.arrays import Floats, unit


@dataclass(frozen=True, eq=False)
class Likeness:
    """Each class's logit is scale × cosine(embedding, its reference) + bias."""

    encoder: Head  # the output that holds the embedding
    names: tuple[str, ...]
    references: Floats  # classes × units, each of length 1
    digest: str  # of the phrases or pictures
    kind: HeadKind = "values"  # plain cosines, unless the model has its own scale
    scale: float = 1
    bias: float = 0

    @property
    def head(self) -> Head:
        return replace(self.encoder, kind=self.kind, units=len(self.names), final_activation="bare")

    def logits(self, embeddings: Floats) -> Floats:
        cosines = unit(embeddings) @ self.references.T
        return np.asarray(self.scale * cosines + self.bias, np.float32)

    def pulled_back(self, weights: Floats, embeddings: Floats, exact: bool) -> Floats:
        """Turns weights on the logits into the gradient at the embeddings.

        Unless it is `exact`, an embedding's length counts as a constant. Scaling an embedding
        leaves its cosine alone, so a map of input × the exact gradient would sum to zero.
        """
        gradient, directions = self.scale * weights @ self.references, unit(embeddings)
        if exact:
            gradient -= directions * (gradient * directions).sum(axis=1, keepdims=True)
        lengths = np.linalg.norm(embeddings, axis=1, keepdims=True)
        return np.asarray(gradient / np.where(lengths > 0, lengths, 1), np.float32)
