"""Cuts a file of plain text, or of JSON records, into windows of tokens."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mxfp4._checkpoints.files import CheckpointError
from mxfp4._integrations.transformers.texts.file import Bytes, TextError, TextFile, end_of
from mxfp4._integrations.transformers.texts.records import Document

WINDOW = 512
_CHECKED_BYTES = 1 << 20
# Text is tokenised in pieces of this many bytes for each token that is wanted. One mostly does.
_BYTES_PER_TOKEN = 16
# Pieces end with a word, or at least with a UTF-8 character.
_REST_OF_WORD = re.compile(rb"\S{0,64}[\x80-\xbf]{0,3}")
_GOLDEN_STEP = (3 - 5**0.5) / 2


def _cut(text: Bytes, position: int) -> int:
    return end_of(_REST_OF_WORD, text, min(position, len(text)))


def _spread(total: int, count: int, size: int) -> Iterator[int]:
    """Where a span of `size` starts in each of `count` equal parts of range(total).

    Even steps would meet only one of two sources whose records alternate. Multiples of the golden
    ratio fall in with no period.
    """
    for part in range(count):
        low, high = total * part // count, total * (part + 1) // count
        yield low + int(part * _GOLDEN_STEP % 1 * (high - low - size + 1))


class Text:
    """The start of the file is checked at once, before anyone waits for a model."""

    def __init__(self, path: Path) -> None:
        self.file = file = TextFile(path)
        file.decode(file.data[: _cut(file.data, _CHECKED_BYTES)])
        position = file.start
        while file.has_records and position < _CHECKED_BYTES and (record := file.record(position)):
            position = record.end

    def _render(self, tokenizer: Any, document: Document) -> tuple[bytes, list[int]]:
        """Its text, and the tokens that follow that."""
        text, end = document.text, tokenizer.eos_token_id
        if text is None or (document.chat and tokenizer.chat_template):
            try:
                text, end = tokenizer.apply_chat_template(document.chat, tokenize=False), None
            except Exception as error:  # a template raises whatever it likes
                problem = f"the model's tokeniser cannot format a chat in it: {error}"
                raise TextError(self.file.path, problem) from error
        try:
            return text.encode(), [end] if text and end is not None else []
        except UnicodeError:  # JSON can spell half a surrogate pair
            raise TextError(self.file.path, f"{text[:60]!r} is not valid Unicode") from None

    def _runs(self, tokenizer: Any, offsets: Iterable[int], tokens: int) -> Iterator[list[int]]:
        """From each offset in the file, at least this many tokens if it has them. None overlap."""
        file, ending = self.file, list[int]()
        # The current record: its text, how much of that is used, and its place in the file.
        text: Bytes = b"" if file.has_records else file.data
        done, begin, end = 0, 0, file.start if file.has_records else len(text)
        decode = bytes.decode if file.has_records else file.decode
        for offset in offsets:
            ids: list[int] = []
            while len(ids) < tokens:
                if done == len(text) or end <= offset:
                    if not (file.has_records and (record := file.record(end, offset))):
                        break
                    done, begin, end = 0, record.begin, record.end
                    text, ending = self._render(tokenizer, record.document)
                if offset > begin:
                    done = max(done, _cut(text, len(text) * (offset - begin) // (end - begin)))
                start, done = done, _cut(text, done + _BYTES_PER_TOKEN * tokens)
                piece = decode(text[start:done])
                ids += tokenizer(piece, add_special_tokens=False, verbose=False).input_ids
                ids += ending if done == len(text) else []
            yield ids

    def windows(self, tokenizer: Any, count: int, length: int, *, spread: bool = False) -> Tensor:
        """At most [count, length] ids: the first, or with `spread` from all through the text.

        Text that does not fill a window gives one shorter one.
        """
        # A model that expects a mark at the start of a text does badly without one.
        mark = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]

        def runs(offsets: Iterable[int], tokens: int) -> Iterator[list[int]]:
            for ids in self._runs(tokenizer, offsets, tokens):
                yield ids[len(mark) :] if ids[: len(mark)] == mark else ids

        size, piece, width = len(self.file.data), _BYTES_PER_TOKEN * length, length - len(mark)
        rows = []
        if spread and size > 2 * count * piece:
            sampled = runs(_spread(size, count, piece), length)
            rows = [ids[:width] for ids in sampled if len(ids) >= width]
        if not rows:
            (ids,) = runs([0], size + 1 if spread else count * length)
            if len(mark) + len(ids) < 2:
                raise TextError(self.file.path, "it holds fewer than two tokens")
            width = min(width, len(ids))
            total = len(ids) // width
            chosen = _spread(total, count, 1) if spread and total > count else range(total)[:count]
            rows = [ids[number * width : (number + 1) * width] for number in chosen]
        return torch.tensor([mark + row for row in rows])


def longest_window(model: Any) -> int:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 1 else torch.iinfo(torch.int32).max


def check_vocabulary(model: Any, windows: Tensor) -> None:
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    if isinstance(size, int) and (largest := int(windows.max())) >= size:
        raise CheckpointError(
            model.name_or_path, f"the tokeniser gives id {largest}, but the model has only {size}"
        )
