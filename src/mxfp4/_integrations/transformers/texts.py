"""Reads a file of plain text, or JSON Lines of texts or chats, as windows of tokens."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from mxfp4._checkpoints.files import CheckpointError, user_path
from mxfp4._core.text import one_line, printable

WINDOW = 512
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TOKENIZER_FILE = re.compile(r"token|vocab|tekken|\.model$")
_FORMS = 'a string, {"text": ...}, or {"messages": [{"role": ..., "content": ...}, ...]}'
# Of a long file, only about this many characters for each token that is wanted are tokenised.
_CHARACTERS_PER_TOKEN = 64

Document = str | list[dict[str, Any]]


class TextError(ValueError):
    def __init__(self, file: Path, problem: str) -> None:
        super().__init__(f"{printable(file)}: {one_line(problem)}")


def _is_turn(turn: object) -> bool:
    if not isinstance(turn, dict) or "role" not in turn:
        return False
    return turn.get("content") is not None or "tool_calls" in turn


def _document(record: object) -> Document | None:
    if isinstance(record, dict):
        record = record.get("messages") or record.get("text")
    if isinstance(record, list):
        return record if record and all(map(_is_turn, record)) else None
    return record if isinstance(record, str) else None


def _is_record(line: str) -> bool:
    try:
        return line.lstrip().startswith(("{", "[{")) and bool(json.loads(line))
    except (ValueError, RecursionError):
        return False


class Text:
    """The file is read and checked at once, before anyone waits for a model."""

    def __init__(self, file: Path) -> None:
        self.file = user_path(file)
        try:
            text = self.file.read_text("utf-8-sig")
        except UnicodeError as error:
            raise TextError(file, f"it is not UTF-8 text ({error}); save it as UTF-8") from None
        if "\0" in text:
            raise TextError(file, "it holds NUL characters; save it as UTF-8 text")
        first_line = text.lstrip().partition("\n")[0]
        self._has_records = file.suffix.lower() in _JSON_SUFFIXES or _is_record(first_line)
        self.documents: list[Document] = self._records(text) if self._has_records else [text]
        if not any(str(document).strip() for document in self.documents):
            raise TextError(file, "it holds no text")

    def _records(self, text: str) -> list[Document]:
        documents = []
        for number, line in enumerate(text.split("\n"), 1):  # a string may hold other line breaks
            if line.strip():
                try:
                    document = _document(json.loads(line))
                except (ValueError, RecursionError) as error:
                    problem = f"is not JSON ({getattr(error, 'msg', error)})"
                    raise TextError(
                        self.file, f"line {number} {problem}; put one whole record on each line"
                    ) from None
                if document is None:
                    raise TextError(self.file, f"line {number} must be {_FORMS}")
                documents.append(document)
        return [document for document in documents if document]

    def _tokens(self, tokenizer: Any, document: Document) -> list[int]:
        text = document
        if not isinstance(document, str):
            try:
                text = tokenizer.apply_chat_template(document, tokenize=False)
            except Exception as error:  # a template raises whatever it likes
                problem = f"the model's tokeniser cannot format a chat in it: {error}"
                raise TextError(self.file, problem) from error
        try:
            ids: list[int] = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        except TypeError:  # JSON can spell half a surrogate pair
            raise TextError(self.file, f"{str(text)[:60]!r} is not valid Unicode") from None
        is_ended = not (self._has_records and isinstance(document, str))
        return ids if is_ended or tokenizer.eos_token_id is None else [*ids, tokenizer.eos_token_id]

    def _enough(self, characters: int, count: int, spread: bool) -> list[Document]:
        step = sum(len(str(document)) for document in self.documents) // characters
        if step < 2:
            return self.documents
        size = characters // count if spread else characters
        pieces: list[Document] = []
        for each in self.documents:
            is_text = isinstance(each, str)
            pieces += [each[i : i + size] for i in range(0, len(each), size)] if is_text else [each]
        if spread:
            return pieces[::step]
        sizes = torch.tensor([len(str(piece)) for piece in pieces]).cumsum(0)
        return pieces[: int((sizes < characters).sum()) + 1]

    def windows(self, tokenizer: Any, count: int, length: int, *, spread: bool = False) -> Tensor:
        """At most [count, length] ids: the first, or with `spread` from all through the text.

        Text that does not fill a window gives one shorter one.
        """
        documents = self._enough(_CHARACTERS_PER_TOKEN * count * length, count, spread)
        ids = [token for each in documents for token in self._tokens(tokenizer, each)]
        # A model that expects a mark at the start of a text does badly without one.
        start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
        ids = ids[len(start) :] if ids[: len(start)] == start else ids
        if len(start) + len(ids) < 2:
            raise TextError(self.file, "it holds fewer than two tokens")
        width = min(length - len(start), len(ids))
        rows = torch.tensor(ids).unfold(0, width, width)
        if len(rows) > count:
            rows = rows[torch.arange(count) * len(rows) // count] if spread else rows[:count]
        return torch.cat((rows.new_tensor(start).expand(len(rows), -1), rows), 1)


def _tokenizer_in(folder: Path) -> Any:
    if not any(_TOKENIZER_FILE.search(file.name) for file in folder.iterdir()):
        return None  # transformers would make an empty one
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each kind fails in its own way
        raise CheckpointError(folder, f"its tokeniser cannot be loaded: {error}") from error


def open_tokenizer(folder: Path, other: Path | None = None) -> Any:
    """The folder's, or else that of the other, which must be the same if both have one."""
    found = [t for each in (folder, other) if each and (t := _tokenizer_in(each)) is not None]
    if not found:
        raise CheckpointError(folder, "it has no tokeniser; copy the original model's into it")
    if len(found) > 1 and found[0].get_vocab() != found[1].get_vocab():
        raise CheckpointError(folder, f"its tokeniser's vocabulary is not that of {other}")
    return found[0]


def longest_window(model: Any) -> int:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 1 else torch.iinfo(torch.int32).max


def check_vocabulary(model: Any, windows: Tensor) -> None:
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    if isinstance(size, int) and (largest := int(windows.max())) >= size:
        raise CheckpointError(
            model.name_or_path, f"the tokeniser gives id {largest}, but the model has only {size}"
        )
