"""See what a convolutional network sees. This is `cnnviz_cli` under its shorter name."""

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest

if TYPE_CHECKING:
    from cnnviz_cli import *  # noqa: F403
else:
    from cnnviz_cli import __all__, __dir__, __doc__, __getattr__, __version__  # noqa: F401
