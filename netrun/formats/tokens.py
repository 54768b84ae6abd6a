"""The structure of a prototxt, for what protobuf's parser does not tell: lines, and sizes before the work is done."""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

_COMMENT_OR_STRING = r"""#.*|"(?:\\.|[^"\\\n]++)*+"?|'(?:\\.|[^'\\\n]++)*+'?"""
_TOKEN = re.compile(rf"{_COMMENT_OR_STRING}|[\w.+-]+|[{{}}<>:\n]")
_NO_BRACE = re.compile(rf"""(?:[^{{}}<>#"']++|{_COMMENT_OR_STRING})++""")


def tokens(text: str) -> Iterator[tuple[str, int]]:
    """Each word, string, brace and colon, with its line."""
    line = 1
    for match in _TOKEN.finditer(text):
        if (token := match[0]) == "\n":
            line += 1
        elif token[0] != "#":
            yield token, line


def block_depths(text: str) -> NDArray[np.int32]:
    """How deep each block lies, the outermost at 1."""
    braces = np.frombuffer(_NO_BRACE.sub("", text).encode(), np.uint8)
    opens = (braces == ord("{")) | (braces == ord("<"))
    depths = opens.astype(np.int32) * 2 - 1
    return depths.cumsum(out=depths)[opens]


def outline(text: str) -> Iterator[tuple[tuple[str, ...], int, bool]]:
    """(enclosing fields and word, line, whether a block opens) for each word and block in the two outer levels."""
    word, enclosing = "", list[str]()
    for token, line in tokens(text):
        if token in "{<":
            enclosing.append(word)
            if len(enclosing) <= 2:
                yield tuple(enclosing), line, True
        elif token in "}>":
            word = enclosing.pop()
        elif token[0] not in ":\"'":
            word = token
            if not enclosing:
                yield (word,), line, False
