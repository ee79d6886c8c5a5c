"""The size of the picture that a network is shown."""

from cnnviz_cli.models.source import Source
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError

# Without a channel axis, anything smaller is a table or a series. scikit-learn's digits are 8×8.
SMALLEST_SIDE = 8


def input_size(width: int | None, height: int | None, source: Source) -> Size:
    asked = source.input_size
    if asked is None:
        if width is None or height is None:
            raise CnnvizError(
                f"{source.name} takes pictures of any size. "
                "Say which it was trained on with --input-size N or WxH."
            )
        return Size(width, height)
    if width not in (None, asked.width) or height not in (None, asked.height):
        raise CnnvizError(
            f"{source.name} takes {width or 'any'}×{height or 'any'} pictures (width×height), "
            f"not {asked}. Leave out --input-size."
        )
    return asked
