"""What stands for a sample of any kind where no model reads it: a preview and a fingerprint."""

from hashlib import sha256
from pathlib import Path

import numpy as np
from PIL import Image

from cnnviz_cli.images.arrays import preview_of
from cnnviz_cli.images.decode import decode
from cnnviz_cli.images.depth import ValueRange, to_levels
from cnnviz_cli.images.find import NO_PHOTOS, Takes, files_of
from cnnviz_cli.support.arrays import Bytes
from cnnviz_cli.support.files import digest_of, file_digest


def is_photo(path: Path, takes: Takes) -> bool:
    return takes == "photos" and not NO_PHOTOS.search(path.name)


def preview(path: Path, value_range: ValueRange | None, takes: Takes) -> Image.Image:
    """A picture itself, or the middle slice or frame of anything else."""
    if is_photo(path, takes):
        return decode(path, value_range)
    from cnnviz_cli.images import clips, stacks, volumes

    if (found := volumes.read_volume(path)) is None:
        reel = clips.open_reel(path, value_range)
        return preview_of(next(reel.read([reel.count // 2])))
    if isinstance(found, stacks.Volume):
        return found.preview
    values = found.values
    while values.ndim > 2:
        axis = int(np.argmin(values.shape))
        values = values.take(values.shape[axis] // 2, axis)
    return Image.fromarray(to_levels(np.atleast_2d(values), stacks.own_span(values))).convert("RGB")


def fingerprint(path: Path, side: int) -> Bytes:
    """A square of noise that only the same values give. It stands in for a thumbnail.

    Scans of different people look alike in any one slice, so only identical ones count as copies.
    """
    from cnnviz_cli.images import volumes

    if (found := volumes.read_volume(path)) is None:
        digest = digest_of(sorted(map(file_digest, files_of(path))))
    else:
        digest = sha256(np.ascontiguousarray(found.values, np.float32).data).hexdigest()
    return np.random.default_rng(int(digest, 16)).integers(0, 256, (side, side), np.uint8)
