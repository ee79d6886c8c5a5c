"""The two towers of a CLIP or SigLIP model: one embeds pictures, and the other phrases."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cnnviz_cli.models.hub import SENTENCEPIECE, TOKENIZER, TOKENIZER_CONFIG, read_config
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.extras import require_extra
from cnnviz_cli.support.text import shortened


class ImageTower(torch.nn.Module):  # type: ignore[misc]
    """The picture's half of the model, which puts out the embedding."""

    main_input_name = "pixel_values"

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.config, self.vision_model = model.config.vision_config, model.vision_model
        self.visual_projection = getattr(model, "visual_projection", torch.nn.Identity())

    def forward(self, images: Tensor) -> Any:
        return self.visual_projection(self.vision_model(pixel_values=images).pooler_output)


@torch.no_grad()  # type: ignore[untyped-decorator]
def embed_phrases(model: Any, files: Mapping[str, Path], phrases: Sequence[str]) -> dict[str, Any]:
    """Returns the `embeddings`, and the model's own `scale` and `bias`. CLIP's bias is None."""
    longest, bias = (
        model.config.text_config.max_position_embeddings,
        getattr(model, "logit_bias", None),
    )
    encode, pad = _tokenizer(files)
    embeddings = []
    for phrase in phrases:
        tokens = encode(phrase)
        if len(tokens) > longest:
            raise CnnvizError(
                f"--prompt '{shortened(phrase)}' has {len(tokens)} tokens, and the "
                f"model reads only {longest}."
            )
        if bias is not None:  # SigLIP reads its last token, and was trained on padded phrases
            tokens += [pad or 0] * (longest - len(tokens))
        pooled = model.text_model(input_ids=torch.tensor([tokens])).pooler_output
        embeddings.append(
            getattr(model, "text_projection", torch.nn.Identity())(pooled)[0].tolist()
        )
    scale = float(model.logit_scale.exp())
    return {"embeddings": embeddings, "scale": scale, "bias": None if bias is None else float(bias)}


def _tokenizer(files: Mapping[str, Path]) -> tuple[Callable[[str], list[int]], int | None]:
    """Returns a function from a phrase to its tokens, and the token that pads them."""
    if SENTENCEPIECE in files:
        require_extra("torch", "sentencepiece")
        from transformers import SiglipTokenizer

        siglip = SiglipTokenizer(str(files[SENTENCEPIECE]))
        return siglip.encode, siglip.pad_token_id
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(files[TOKENIZER]))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    pad = read_config(files[TOKENIZER_CONFIG], "its tokenizer").get("pad_token") or ""
    pad = pad["content"] if isinstance(pad, dict) else pad
    return lambda phrase: tokenizer.encode(phrase).ids, tokenizer.token_to_id(pad)
