"""What every call from Python shares: its signature, its errors and its workers."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, cast, overload

from cnnviz_cli.images.decode import large_pictures
from cnnviz_cli.options.declaration import Options, fields_of
from cnnviz_cli.running.parallel import workers_joined
from cnnviz_cli.support import machine
from cnnviz_cli.support.errors import CnnvizError, exit_as_error
from cnnviz_cli.support.overrides import SharedOverride

if TYPE_CHECKING:
    from PIL import Image

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
Function = TypeVar("Function", bound=Callable[..., Any])
KEYWORDS = {"class": "target"}
LISTINGS = {"`cnnviz layers`": "lens.layers", "`cnnviz classes`": "lens.labels"}


@functools.cache
def _numpys_blas() -> Any:
    """Returns a controller for NumPy's own OpenBLAS. A BLAS that a framework uses is left out."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(prefix="libscipy_openblas")


# OpenBLAS's threads spin after each small product, and would take the cores from the network.
_one_blas_thread = SharedOverride(
    lambda: nullcontext() if machine.is_own_process else _numpys_blas().limit(limits=1)
)


class PerImage(Protocol[Returned]):
    """The type of a method that gives one result for an image, and a list for several."""

    @overload
    def __call__(
        self, images: "str | os.PathLike[str] | Image.Image", *args: Any, **options: Any
    ) -> Returned: ...
    @overload
    def __call__(self, images: list[Any], *args: Any, **options: Any) -> list[Returned]: ...
    @overload
    def __call__(self, images: Any, *args: Any, **options: Any) -> Any: ...


def per_image(method: Callable[..., Returned]) -> PerImage[Returned]:
    """Only tells type checkers that the method is a `PerImage`."""
    return cast(PerImage[Returned], method)


def takes(options: type[Options]) -> Callable[[Function], Function]:
    """Decorates a function that takes `**options`, to list them in its signature and docstring."""

    def decorate(function: Function) -> Function:
        signature, fields = inspect.signature(function), fields_of(options)
        own = {n: p for n, p in signature.parameters.items() if p.kind is not p.VAR_KEYWORD}
        for name, field in fields.items():
            keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
            if name != "out":  # without it, Python writes nothing
                own[name] = own.get(name, keyword).replace(default=field.default)
        listed = "".join(f"\n    {name}: {field.option.help}" for name, field in fields.items())
        call = in_python(function)
        call.__doc__ = f"{inspect.getdoc(function)}\n\nOptions:{listed}"
        call.__signature__ = signature.replace(parameters=list(own.values()))  # type: ignore[attr-defined]
        return cast(Function, call)

    return decorate


def in_python(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Waits for the call's workers, and adds the options' Python names to its errors."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        try:
            with exit_as_error(), workers_joined(), large_pictures, _one_blas_thread:
                return function(*args, **kwargs)
        except CnnvizError as error:
            flags = re.findall(r"(?<!\S)--(?!debug)([a-z][a-z-]+)", str(error))
            names = {
                f"--{flag}": f"{KEYWORDS.get(flag, flag).replace('-', '_')}=" for flag in flags
            }
            names |= {listing: name for listing, name in LISTINGS.items() if listing in str(error)}
            if names and not hasattr(error, "__notes__"):
                error.add_note(f"In Python, {'; '.join(map(' is '.join, names.items()))}")
            raise

    return call
