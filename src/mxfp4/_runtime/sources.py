"""Reads the kernels' sources, which ship inside the package."""

from importlib import resources


def read_kernels(package: str, *suffixes: str) -> dict[str, str]:
    """The texts in a package's kernels/ folder by name, sorted so that cache keys are stable."""
    files = (resources.files(package) / "kernels").iterdir()
    wanted = (file for file in files if file.name.endswith(suffixes))
    return dict(sorted((file.name, file.read_text(encoding="utf-8")) for file in wanted))
