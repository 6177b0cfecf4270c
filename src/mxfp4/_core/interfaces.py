"""Checks another library's private interfaces before they are relied on, and hooks into them."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any


def _difference(name: str, parameters: list[str]) -> str | None:
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        return f"{name} is missing ({error})"
    leading = list(inspect.signature(found).parameters)[: len(parameters)] if parameters else []
    if leading != parameters:
        return f"{name} starts with ({', '.join(leading)}), not ({', '.join(parameters)})"
    return None


def require(library: ModuleType, checked: str, interfaces: Mapping[str, str]) -> None:
    """Raises ImportError, naming the first interface that differs.

    Args:
        library: its top-level package.
        checked: the versions that are known to work.
        interfaces: for each "module:attribute", the first parameters that it must take, if any.
    """
    for name, parameters in interfaces.items():
        if difference := _difference(name, parameters.split()):
            raise ImportError(
                f"mxfp4 cannot work with {library.__name__} {library.__version__}: {difference}; "
                f"install {library.__name__} {checked}, or upgrade mxfp4"
            )


def run_before(function: str, step: Callable[..., object]) -> None:
    """From now on, each call of "module:path.to.function" first passes its arguments to `step`."""
    module, _, path = function.partition(":")
    owner_path, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner_path}")
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        step(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)
