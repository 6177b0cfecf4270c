"""Errors that cross layers."""


class BuildError(RuntimeError):
    """A back end could not compile or load a kernel. Nothing has been launched."""
