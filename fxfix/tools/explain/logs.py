"""Search a log of any size and encoding for many patterns, in one pass and in bounded memory."""

import codecs
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from fxfix.errors import Error
from fxfix.text import decode, wide_encoding

BLOCK = 1 << 20
REACH = 2048  # how much of a very long line a pattern sees, on each side of its fixed text
_COLOUR = re.compile(rb"(?:\x1b|\\x1b|\\u001b|\\033|#033|\^\[)\[[0-9;?]{0,32}[A-Za-z]")
_WEB_SPACE = "\N{NO-BREAK SPACE}".encode()  # in a log that was copied from a web page
_NOT_ASCII = bytes(range(128, 256))
_ARCHIVES = {b"PK\x03\x04": "zip", b"\xfd7zXZ\x00": "xz", b"BZh91AY": "bzip2", b"\x28\xb5\x2f\xfd": "zstd"}
_NAMED_WORD = re.compile(r"\(\?P<\w+>(\w+)\)(?![?*{])")
_TOKEN = re.compile(r"\\(?:x..|u....|\d+|.)|\[\^?\]?(?:\\.|[^\]\\])*\]|\{\d*,?\d*\}|.", re.DOTALL)


class UnreadableLog(Error):
    """A log that cannot be opened or unpacked."""


@dataclass(frozen=True)
class Hit:
    pattern: str
    line_number: int
    match: re.Match[str]  # on the line, without its colour codes
    buffer: bytes = field(repr=False)
    position: int  # in the buffer

    def before(self) -> list[str]:
        """The lines just above it, as far as they are within reach."""
        return [decode(line) for line in self.buffer[max(0, self.position - REACH) : self.position + 1].splitlines()][
            :-1
        ]

    def after(self) -> list[str]:
        return [decode(line) for line in self.buffer[self.position : self.position + REACH].splitlines()][1:]


def search(stream: io.BufferedIOBase, patterns: Iterable[str]) -> Iterator[Hit]:
    """Each match, in the order of the lines. A pattern runs only on the lines that hold its fixed text."""
    by_text: dict[bytes, list[re.Pattern[str]]] = {}
    for pattern in dict.fromkeys(patterns):
        for text in fixed_texts(pattern):
            by_text.setdefault(text.lower(), []).append(re.compile(pattern, re.ASCII))
    buffer, start, line_number, newline = b"", 0, 1, b""
    for block in itertools.chain(filter(None, _blocks(stream)), [b""]):
        buffer = buffer[:start] + _COLOUR.sub(b"", buffer[start:] + block).replace(_WEB_SPACE, b" ")
        newline = newline or (b"\r" if b"\r" in buffer and b"\n" not in buffer else b"\n")
        end = max(start, len(buffer) - REACH) if block else len(buffer)
        counted, lowered = start, buffer.lower()
        places = sorted((position, text) for text in by_text for position in _places(lowered, text, start, end))
        for position, text in places:
            line_number, counted = line_number + buffer.count(newline, counted, position), position
            line = _line_at(buffer, position, text)
            for compiled in by_text[text]:
                yield from (
                    Hit(compiled.pattern, line_number, match, buffer, position) for match in compiled.finditer(line)
                )
        line_number += buffer.count(newline, counted, end)
        buffer, start = buffer[max(0, end - REACH) :], min(end, REACH)


def fixed_texts(pattern: str) -> Sequence[bytes]:
    """For each alternative of a pattern, the longest ASCII text that a match holds, in some case. Or none."""
    if re.compile(pattern).flags & re.VERBOSE:
        return [b""]
    alternatives, depth = [[""]], 0
    for token in _TOKEN.findall(_NAMED_WORD.sub(r"\1", pattern)):
        runs = alternatives[-1]
        depth += (token == "(") - (token == ")")
        is_plain = re.fullmatch(r"\\[^\w]|[^\\.^$*+?()|\[{]", token) and token.isascii()
        if depth == 0 and token == "|":
            alternatives.append([""])
        elif depth == 0 and is_plain:
            runs[-1] += token[-1]
        else:
            if token[0] in "*?{":  # the character before it may be absent
                runs[-1] = runs[-1][:-1]
            runs.append("")
    return list(dict.fromkeys(max(runs, key=len).encode() for runs in alternatives))


def _places(buffer: bytes, text: bytes, start: int, end: int) -> Iterator[int]:
    """Where `text` begins: once for each line, or for each stretch of a very long one."""
    while start < end and 0 <= (position := buffer.find(text, start)) < end:
        yield position
        start = min(_line_end(buffer, position) + 1, position + REACH // 2)


def _line_end(buffer: bytes, position: int) -> int:
    limit = min(len(buffer), position + REACH)
    for mark in (b"\n", b"\r"):
        found = buffer.find(mark, position, limit)
        limit = limit if found < 0 else found
    return limit


def _line_at(buffer: bytes, position: int, text: bytes) -> str:
    """Decoded alone, as one log may mix Python's UTF-8 with a tool's GBK."""
    first, last = max(0, position - REACH), _line_end(buffer, position)
    for mark in (b"\n", b"\r"):
        first = max(first, buffer.rfind(mark, first, position) + 1)
    data = buffer[first:last]
    if last - first >= REACH:  # a cut may fall inside a character
        data = data.strip(_NOT_ASCII)
    line = decode(data)
    return line if text.decode() in line.lower() else data.decode("utf-8", "replace")


def _blocks(stream: io.BufferedIOBase) -> Iterator[bytes]:
    """The log's bytes, unpacked, and in an encoding that keeps ASCII as it is."""
    head = stream.read(BLOCK)
    if head.startswith(b"\x1f\x8b"):
        try:
            yield from _blocks(gzip.GzipFile(fileobj=_Rejoined(head, stream), mode="rb"))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UnreadableLog(f"The log is a damaged gzip file ({error}). Unpack what is left with zcat.") from error
        return
    for mark, kind in _ARCHIVES.items():
        if head.startswith(mark):
            raise UnreadableLog(f"The log is a {kind} archive. Unpack it first: only gzip is read as it is.")
    blocks = itertools.chain([head], iter(lambda: stream.read(BLOCK), b""))
    wide = wide_encoding(head)
    yield from (text.encode() for text in codecs.iterdecode(blocks, wide, "replace")) if wide else blocks


class _Rejoined(io.BytesIO):
    """A stream with its head put back, as a pipe cannot be rewound."""

    def __init__(self, head: bytes, rest: io.BufferedIOBase) -> None:
        super().__init__(head)
        self._rest = rest

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size) or self._rest.read(size)
