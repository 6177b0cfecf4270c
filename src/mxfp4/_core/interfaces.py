"""Checks another library's private interfaces before they are relied on."""

import inspect
import pkgutil
from collections.abc import Mapping
from types import ModuleType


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
