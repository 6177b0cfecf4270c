"""Optional dependencies."""

import importlib


class MissingExtraError(ImportError):
    """A feature needs a package that is not installed."""


def require(extra: str, purpose: str) -> None:
    """Imports the package that the extra of the same name installs."""
    try:
        importlib.import_module(extra)
    except ModuleNotFoundError as error:
        if error.name != extra:
            raise
        raise MissingExtraError(
            f"{purpose} needs the `{extra}` extra, mxfp4[{extra}]; run `pip install {extra}`",
            name=extra,
        ) from None
