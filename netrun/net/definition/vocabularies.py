"""Keeps a text layer's words with a net's weights, since editing the training text changes the words' numbers."""

import json
from collections.abc import Collection

from netrun.errors import DataError, FileError
from netrun.formats.files import PathLike
from netrun.formats.weights.caffemodel import read_extra
from netrun.layer_types.data.text import TextData
from netrun.net.definition.wiring import Wiring


def packed(wiring: Wiring) -> bytes:
    """The words of each text layer, by its first top, to be saved with the weights."""
    words = {layer.definition.top[0]: layer.words for layer in wiring.of_type(TextData)}
    return json.dumps(words).encode() if words else b""


def stored_in(path: PathLike) -> dict[str, list[str]]:
    """The words that were saved with these weights, by the blob that held their numbers."""
    try:
        stored = json.loads(read_extra(path, "vocabularies") or "{}")
        return {blob: list(map(str, words)) for blob, words in stored.items()}
    except (ValueError, TypeError, AttributeError):
        raise FileError(f"{path} is damaged: its list of words cannot be read") from None


def require_same_words(wiring: Wiring, path: PathLike, loaded: Collection[str]) -> None:
    """Raise an error if one of the `loaded` layers reads words that had other numbers when the weights were saved."""
    for layer in wiring.of_type(TextData):
        blob = layer.definition.top[0]
        if any(blob in wired.bottoms and wired.layer.name in loaded for wired in wiring.layers):
            for number, (saved, own) in enumerate(zip(stored_in(path).get(blob, ()), layer.words, strict=False)):
                if saved != own:
                    raise DataError(
                        f"word {number} is {saved!r} in {path}, but {own!r} in {layer.param.vocabulary}; "
                        f"run `netrun vocabulary {path} > words.txt`, and name words.txt as the layers' `vocabulary`"
                    )
