"""A colour map as a CSS gradient, for the keys of the HTML pages."""

from cnnviz_cli.render.colours import colormap


def css_gradient(name: str) -> str:
    table = colormap(name)
    stops = (table[3 * level : 3 * level + 3].hex() for level in range(0, 256, 17))
    return f"linear-gradient(to right, {', '.join(f'#{stop}' for stop in stops)})"
