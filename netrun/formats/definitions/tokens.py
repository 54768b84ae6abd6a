"""The structure of a prototxt, for what protobuf's parser does not tell: lines, and sizes before the work is done."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

_COMMENT_OR_STRING = r"""#.*|"(?:\\.|[^"\\\n]++)*+"?|'(?:\\.|[^'\\\n]++)*+'?"""
_TOKEN = re.compile(rf"{_COMMENT_OR_STRING}|[\w.+-]+|[{{}}<>:\n]")
_NEXT_BRACE = re.compile(rf"""(?:[^{{}}<>#"']++|{_COMMENT_OR_STRING})*+(?:([{{<])|[}}>]|\Z)""")
_RESPELT = re.compile(
    rf"(?P<kept>{_COMMENT_OR_STRING})|-(?P<gap>(?:\s|#.*+)++)|(?<![\w.+-])(?P<zeros>0[xX]?0*)(?=[0-7](?![\w.]))"
)
_LIST = re.compile(r"\s*:\s*\[")
_SIZES = "kernel_size", "stride", "pad"
_LISTED = {"": ("device_id",), "pooling_param": _SIZES, "pooling_nd_param": _SIZES}  # by the block that they are in
_PATH_FIELDS = "class_file|file_name|label_map_file|mean_file|root_folder|snapshot_prefix|source|vocabulary|weights"
_PATH = re.compile(rf"(?P<field>\b(?:{_PATH_FIELDS}|(?:train_|test_)?net)\s*:\s*)?(?P<text>{_COMMENT_OR_STRING})")
_PATH_ESCAPE = re.compile(r"""\\(?:[\\'"?]|[23][0-7]{2}|x[89a-fA-F][0-9a-fA-F]|u[0-9a-fA-F]{4})""")


def with_typed_paths(text: str) -> str:
    r"""The text with slashes in each path that was typed with single backslashes, such as "D:\data\train_lmdb".

    By the format's rules that holds a tab. A path is escaped only for a backslash, a quote or a letter beyond ASCII.
    """

    def respell(match: re.Match[str]) -> str:
        typed = match["field"] and "\\" in _PATH_ESCAPE.sub("", match["text"])
        return match[0].replace("\\", "/") if typed else match[0]

    return _PATH.sub(respell, text) if "\\" in text else text


def respelt(text: str) -> str:
    """The text as protobuf's Python parser needs it, with every word in its place.

    Caffe's parser also takes a gap after a minus, 01 or 0x1 for a switch or an enum, and an escaped question mark.
    """

    def respell(match: re.Match[str]) -> str:
        if kept := match["kept"]:
            return re.sub(r"(\\\\)|\\(?=\?)", r"\1", kept).ljust(len(kept)) if "?" in kept else kept
        return f"{match['gap']}-" if match["gap"] else " " * len(match["zeros"])

    return _RESPELT.sub(respell, text)


def with_lists(text: str) -> str:
    """The text with a plural name for each field that is single in Caffe, but is given as a list, as in a fork."""
    blocks: list[tuple[str, dict[str, list[int]]]] = [("", defaultdict(list))]  # with the ends of their fields' names
    word, plurals = "", list[int]()
    for match in _TOKEN.finditer(text + "\n}"):  # that brace ends the outermost block
        if (token := match[0]) in "{<":
            blocks.append((word, defaultdict(list)))
        elif token in "}>" and blocks:
            for ends in blocks.pop()[1].values():
                plurals += ends if len(ends) > 1 or _LIST.match(text, ends[0]) else ()
        elif token.isidentifier() and blocks:
            word, (block, fields) = token, blocks[-1]
            if word in _LISTED.get(block, ()):
                fields[word].append(match.end())
    return "s".join(text[start:stop] for start, stop in itertools.pairwise([0, *sorted(plurals), len(text)]))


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
