"""The fields of Sparkplug B's protobuf payload that Midwatch reads. Others are skipped.

They are declared here because the Sparkplug packages on PyPI cannot be installed beside Midwatch's
dependencies: pysparkplug 0.6.1 requires paho-mqtt<2, mqtt-spb-wrapper 2.1.2 requires paho-mqtt
1.6.1 and protobuf 3.20.3, and tahutils 0.1.11 requires protobuf<5.
"""

from typing import Any

from google.protobuf import descriptor_pb2, message_factory

_VALUE_FIELDS = [
    "int_value uint32",
    "long_value uint64",
    "float_value float",
    "double_value double",
]
_VALUE_FIELDS += ["boolean_value bool", "string_value string"]
# Field numbers, with each field's name and type. Fields named `*_value` form the oneof `value`.
_MESSAGES = {
    "Payload": {1: "timestamp uint64", 2: "metrics Metric[]", 3: "seq uint64"},
    "Metric": {
        1: "name string",
        2: "alias uint64",
        3: "timestamp uint64",
        4: "datatype uint32",
        5: "is_historical bool",
        7: "is_null bool",
        9: "properties PropertySet",
        **dict(enumerate(_VALUE_FIELDS, 10)),
        18: "template_value Template",
    },
    "Template": {2: "metrics Metric[]", 5: "is_definition bool"},
    "PropertySet": {1: "keys string[]", 2: "values PropertyValue[]"},
    "PropertyValue": dict(enumerate(_VALUE_FIELDS, 3)),
}


def _build_payload_class() -> Any:
    field_proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="midwatch/sparkplug_b.proto", package="spb")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            name, type_name = declaration.removesuffix("[]").split()
            label = (
                field_proto.LABEL_REPEATED
                if declaration.endswith("[]")
                else field_proto.LABEL_OPTIONAL
            )
            field = message.field.add(name=name, number=number, label=label)
            if type_name in _MESSAGES:
                field.type, field.type_name = field_proto.TYPE_MESSAGE, f".spb.{type_name}"
            else:
                field.type = getattr(field_proto, f"TYPE_{type_name.upper()}")
            if name.endswith("_value"):
                if not message.oneof_decl:
                    message.oneof_decl.add(name="value")
                field.oneof_index = 0
    return message_factory.GetMessages([file])["spb.Payload"]


Payload = _build_payload_class()
