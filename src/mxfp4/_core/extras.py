"""Optional dependencies."""

import importlib


class MissingExtraError(ImportError):
    """A feature needs a package that is not installed."""


def require(extra: str, purpose: str, module: str | None = None) -> None:
    """Imports a module that the extra installs, by default the one of the same name."""
    module = module or extra
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        package = module.replace("_", "-")
        raise MissingExtraError(
            f"{purpose} needs the `{extra}` extra, mxfp4[{extra}]; run `pip install {package}`",
            name=module,
        ) from None
