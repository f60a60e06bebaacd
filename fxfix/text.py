"""Decode text as users have it: UTF-8, GBK, or UTF-16 from a Windows shell."""

import codecs
import re

_CHINESE = re.compile("[\u4e00-\u9fff]")
# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def wide_encoding(head: bytes) -> str | None:
    """The encoding of a file that starts with `head`, if it is one in which ASCII is not one byte."""
    for encoding, marks in _MARKS.items():
        if head.startswith(marks):
            return encoding
    even, odd = head[0:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > max(min(len(head), 4096) / 8, 4 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def decode(data: bytes) -> str:
    """Text in any encoding that keeps ASCII as it is. What is neither UTF-8 nor GBK is replaced."""
    text = data.decode("utf-8-sig", "replace")
    errors = text.count("\N{REPLACEMENT CHARACTER}")
    # Loggers cut lines inside a character. GBK would accept many such lines, and swallow the ASCII after the Chinese.
    if errors == 0 or errors <= len(_CHINESE.findall(text)):
        return text
    try:
        return data.decode("gb18030")
    except UnicodeDecodeError:
        return text
