"""The structure of a prototxt, for what protobuf's parser does not tell: lines, and sizes before the work is done."""

import re
from collections.abc import Iterator

_COMMENT_OR_STRING = r"""#.*|"(?:\\.|[^"\\\n]++)*+"?|'(?:\\.|[^'\\\n]++)*+'?"""
_TOKEN = re.compile(rf"{_COMMENT_OR_STRING}|[\w.+-]+|[{{}}<>:\n]")
_NEXT_BRACE = re.compile(rf"""(?:[^{{}}<>#"']++|{_COMMENT_OR_STRING})*+(?:([{{<])|[}}>]|\Z)""")
_RESPELT = re.compile(
    rf"(?P<kept>{_COMMENT_OR_STRING})|-(?P<gap>(?:\s|#.*+)++)|(?<![\w.+-])(?P<zeros>0[xX]?0*)(?=[0-7](?![\w.]))"
)


def respelt(text: str) -> str:
    """The text as protobuf's Python parser needs it, with every word in its place.

    Caffe's parser also takes a gap after a minus, 01 or 0x1 for a switch or an enum, and an escaped question mark.
    """

    def respell(match: re.Match[str]) -> str:
        if kept := match["kept"]:
            return re.sub(r"(\\\\)|\\(?=\?)", r"\1", kept).ljust(len(kept)) if "?" in kept else kept
        return f"{match['gap']}-" if match["gap"] else " " * len(match["zeros"])

    return _RESPELT.sub(respell, text)


def tokens(text: str) -> Iterator[tuple[str, int]]:
    """Each word, string, brace and colon, with its line."""
    line = 1
    for match in _TOKEN.finditer(text):
        if (token := match[0]) == "\n":
            line += 1
        elif token[0] != "#":
            yield token, line


def block_depths(text: str) -> Iterator[int]:
    """How deep each block lies, the outermost at 1, up to any brace that closes nothing."""
    depth = 0
    for match in _NEXT_BRACE.finditer(text):
        depth += 1 if match[1] else -1
        if depth < 0:
            return
        if match[1]:
            yield depth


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
