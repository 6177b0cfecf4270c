"""Opens a model's tokeniser."""

import re
import tempfile
from pathlib import Path
from typing import Any

import transformers

from mxfp4._checkpoints.files import CheckpointError
from mxfp4._integrations.transformers.source.companions import as_plain_utf8

_TOKENIZER_FILE = re.compile(r"token|vocab|tekken|\.model$")


def _tokenizer_in(folder: Path) -> Any:
    if not any(_TOKENIZER_FILE.search(file.name) for file in folder.iterdir()):
        return None  # transformers would make an empty one
    with tempfile.TemporaryDirectory() as readable:
        for file in folder.iterdir():
            if (contents := as_plain_utf8(file)) is None:
                Path(readable, file.name).symlink_to(file.absolute())
            else:
                Path(readable, file.name).write_bytes(contents)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                readable, trust_remote_code=False
            )
            tokenizer("a")  # some of its settings are first read here
        except Exception as error:  # each kind fails in its own way
            problem = str(error).replace(readable, str(folder))
            raise CheckpointError(folder, f"its tokeniser cannot be loaded: {problem}") from error
    return tokenizer


def open_tokenizer(folder: Path, other: Path | None = None) -> Any:
    """The folder's, or else that of the other, which must be the same if both have one."""
    found = [t for each in (folder, other) if each and (t := _tokenizer_in(each)) is not None]
    if not found:
        raise CheckpointError(folder, "it has no tokeniser; copy the original model's into it")
    if len(found) > 1 and found[0].get_vocab() != found[1].get_vocab():
        raise CheckpointError(folder, f"its tokeniser's vocabulary is not that of {other}")
    return found[0]
