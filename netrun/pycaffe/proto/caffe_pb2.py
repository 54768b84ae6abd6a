"""Every message, enum and constant of caffe.proto, under the names that protoc would give them."""

from typing import TYPE_CHECKING, Any

from google.protobuf import message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from netrun.formats import schema

DESCRIPTOR = schema.pool.FindFileByName("caffe.proto")

for _name, _message in DESCRIPTOR.message_types_by_name.items():
    globals()[_name] = message_factory.GetMessageClass(_message)
    globals()[_name].__module__ = __name__  # where pickle looks for the class

for _name, _enum in DESCRIPTOR.enum_types_by_name.items():
    globals()[_name] = EnumTypeWrapper(_enum)
    globals().update(globals()[_name].items())

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
