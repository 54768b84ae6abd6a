"""Lists the words that a net's text layer numbers."""

from netrun.errors import DefinitionError, located
from netrun.formats.definitions.prototxt import read_net
from netrun.formats.files import PathLike
from netrun.layer_types import type_of
from netrun.layer_types.data.text import TextData, vocabulary_of


def vocabulary(model: PathLike) -> list[str]:
    """The words of the net's first TextData layer, in the order of their numbers."""
    definition = read_net(model)
    for index, layer in enumerate(definition.message.layer):
        if issubclass(type_of(layer), TextData):
            with located(definition.place(index)):
                return vocabulary_of(layer.text_data_param, definition.path)
    raise DefinitionError(f"{model} has no TextData layer; give the net that trains")
