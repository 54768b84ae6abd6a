"""The message classes of proto/*.proto.

They live in a private pool, so that a user's own caffe_pb2 can be imported beside them.
"""

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any

pool = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(
    (resources.files(__package__) / "schema.binpb").read_bytes()
).file:
    pool.Add(_file)


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


AnnotatedDatum = _message("caffe.AnnotatedDatum")
Datum = _message("caffe.Datum")
FillerParameter = _message("caffe.FillerParameter")
LabelMap = _message("caffe.LabelMap")
LayerParameter = _message("caffe.LayerParameter")
NetParameter = _message("caffe.NetParameter")
NetState = _message("caffe.NetState")
ParamSpec = _message("caffe.ParamSpec")
SolverParameter = _message("caffe.SolverParameter")
StoredBlob = _message("netrun.StoredBlob")
StoredCard = _message("netrun.StoredCard")
StoredLayer = _message("netrun.StoredLayer")
StoredNet = _message("netrun.StoredNet")
StoredState = _message("netrun.StoredState")
StoredV1Layer = _message("netrun.StoredV1Layer")

TRAIN, TEST = 0, 1


def enum_name(message: Message, field: str) -> str:
    return message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name


def optional(message: Message, field: str) -> Any:
    """The field's value if the file gave one, else None."""
    return getattr(message, field) if message.HasField(field) else None
