"""Lists the words that a net's text layer numbers."""

from pathlib import Path

from netrun.errors import DefinitionError, FileError, located
from netrun.formats.definitions.prototxt import read_net
from netrun.formats.files import PathLike
from netrun.layer_types import type_of
from netrun.layer_types.data.text import TextData, vocabulary_of
from netrun.net.definition.vocabularies import stored_in


def vocabulary(model: PathLike) -> list[str]:
    """The words of a net's first TextData layer, or those saved with its weights, in the order of their numbers."""
    if Path(model).suffix in (".caffemodel", ".h5"):
        for words in stored_in(model).values():
            return words
        raise FileError(f"{model} holds no words; give the net that trains")
    definition = read_net(model)
    for index, layer in enumerate(definition.message.layer):
        if issubclass(type_of(layer), TextData):
            with located(definition.place(index)):
                return vocabulary_of(layer.text_data_param, definition.path)
    raise DefinitionError(f"{model} has no TextData layer; give the net that trains")
