"""Errors that cross layers."""


class BuildError(RuntimeError):
    """A back end could not compile or load a kernel. Nothing has been launched."""


class RejectedBuildError(BuildError):
    """A kernel compiled into code that must not run. Another plan may do."""


class PostponedError(BuildError):
    """A back end cannot be used while a graph is being captured, but may be afterwards."""
