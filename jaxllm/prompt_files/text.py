"""An input file's text, read in bounded memory, with a way to put some of it back."""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

MAX_CHARACTERS = 2**23  # of one row
TOO_LONG = f"the row is longer than {MAX_CHARACTERS} characters"
PIECE = 2**12
BLANK = " \t\n\ufeff\x1a\xa0"  # with the marks that joined files and old editors leave
COMPRESSED: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
UNREAD = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet",
    rb"PAR1\x15": "Parquet",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
}


class Text:
    """Hands out pieces, none of which goes past the end of a line, and counts the lines."""

    def __init__(self, file: io.TextIOBase) -> None:
        self.line = 1
        self._file = file
        self._returned: list[str] = []  # the next piece is the last

    def piece(self) -> str:
        """Empty at the end of the file."""
        piece = self._returned.pop() if self._returned else self._file.readline(PIECE)
        self.line += piece.endswith("\n")
        return piece

    def put_back(self, text: str) -> None:
        self.line -= text.count("\n")
        self._returned += reversed(
            [*iter(functools.partial(io.StringIO(text).readline, PIECE), "")]
        )

    def drop_character(self) -> None:
        self.put_back(self.piece()[1:])

    def peek(self) -> str:
        self.put_back(piece := self.piece())
        return piece

    def at_least(self, size: int) -> str:
        """Whole pieces, up to the end of the file."""
        pieces = []
        while size > 0 and (piece := self.piece()):
            pieces.append(piece)
            size -= len(piece)
        return "".join(pieces)

    def rest_of_line(self) -> str:
        """With its newline. Of a line that is too long, only enough to tell so is kept."""
        pieces, size = [], 0
        while piece := self.piece():
            if size <= MAX_CHARACTERS:
                pieces.append(piece)
            size += len(piece)
            if piece.endswith("\n"):
                break
        return "".join(pieces)

    def skip(self, characters: str) -> str:
        """Passes over those characters, and returns the next one without taking it."""
        while piece := self.piece():
            if rest := piece.lstrip(characters):
                self.put_back(rest)
                return rest[0]
        return ""


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[Text]:
    """Bytes that are not valid in the encoding come through as lone surrogates."""
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"there is no input file {path}")
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise ValueError(f"there is no encoding {encoding!r}") from None
    with path.open("rb") as raw:
        try:
            openers = (o for magic, o in COMPRESSED.items() if re.match(magic, raw.peek(10)))
            binary = next(openers, lambda file: file)(raw)
            for magic, kind in UNREAD.items():
                if re.match(magic, binary.peek(5)):
                    raise ValueError(f"{path} is {kind}; save it as JSON Lines or CSV")
            encoding = encoding or json.detect_encoding(binary.peek(4)[:4])
            yield Text(io.TextIOWrapper(binary, encoding, "surrogateescape"))
        except UnicodeError as error:
            raise ValueError(f"{path} is not valid {encoding}: {error}") from None
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            if getattr(error, "errno", None):  # gzip and bz2 raise an OSError without one
                raise
            raise ValueError(f"{path} is compressed, and cut short or damaged: {error}") from None


def checked(row: str) -> str:
    if len(row) > MAX_CHARACTERS:
        raise ValueError(TOO_LONG)
    if re.search("[\ud800-\udfff]", row):
        raise ValueError(
            "the row is not valid UTF-8 or UTF-16; save the file as UTF-8, or name its encoding, "
            "as in --encoding cp1252"
        )
    return row
