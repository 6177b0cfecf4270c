"""Reads the kernels' sources, which ship inside the package."""

import hashlib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path


def read_kernels(package: str, *suffixes: str) -> dict[str, str]:
    """The texts under a package's kernels/ folder, by the paths with which they are included.

    They are sorted, so that cache keys are stable.
    """
    texts, folders = {}, [("", resources.files(package) / "kernels")]
    for prefix, folder in folders:
        for entry in folder.iterdir():
            if entry.is_dir():
                folders.append((f"{prefix}{entry.name}/", entry))
            elif entry.name.endswith(suffixes):
                texts[prefix + entry.name] = entry.read_text(encoding="utf-8")
    return dict(sorted(texts.items()))


def digest(sources: Mapping[str, str]) -> str:
    """Changes with any of the texts."""
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]


def write_sources(files: Mapping[str, str], folder: str | Path) -> None:
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
