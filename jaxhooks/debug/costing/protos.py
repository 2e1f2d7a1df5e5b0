"""The parts of XLA's messages that are read here, by their field numbers in `hlo.proto`.

jaxlib hands those messages out as bytes, and ships no classes for them.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"int": _Field.TYPE_INT64, "bool": _Field.TYPE_BOOL, "str": _Field.TYPE_STRING}
# A type in a list is repeated.
_MESSAGES: dict[str, dict[str, tuple[int, Any]]] = {
    "Dump": {"module": (1, "Module"), "assignment": (3, "BufferAssignment")},  # `HloProto`
    "Module": {
        "name": (1, "str"),
        "computations": (3, ["Computation"]),
        "entry_id": (6, "int"),
        "schedule": (7, "Schedule"),
        "frames": (17, "FrameIndex"),
    },
    "Schedule": {"entries": (1, ["ScheduleEntry"])},  # a map, by the computation's id
    "ScheduleEntry": {"id": (1, "int"), "order": (2, "Order")},
    "Order": {"instruction_ids": (1, ["int"])},
    "Computation": {"instructions": (2, ["Instruction"]), "id": (5, "int"), "root_id": (6, "int")},
    "Instruction": {
        "name": (1, "str"),
        "opcode": (2, "str"),
        "shape": (3, "Shape"),
        "metadata": (7, "Metadata"),
        "parameter_number": (9, "int"),
        "tuple_index": (13, "int"),
        "id": (35, "int"),
        "operand_ids": (36, ["int"]),
        "called_ids": (38, ["int"]),
    },
    "Shape": {"element_type": (2, "int"), "dimensions": (3, ["int"]), "parts": (4, ["Shape"])},
    "Metadata": {"op_name": (2, "str"), "frame_id": (15, "int")},
    "FrameIndex": {
        "files": (1, ["str"]),
        "functions": (2, ["str"]),
        "locations": (3, ["Location"]),
        "frames": (4, ["Frame"]),
    },
    "Location": {"file_id": (1, "int"), "function_id": (2, "int"), "line": (3, "int")},
    "Frame": {"location_id": (1, "int"), "parent_id": (2, "int")},
    "BufferAssignment": {
        "buffers": (1, ["Buffer"]),
        "allocations": (3, ["Allocation"]),
    },
    "Buffer": {"id": (1, "int"), "size": (2, "int"), "defined_at": (3, "Definition")},
    "Definition": {"shape_index": (3, ["int"]), "instruction_id": (4, "int")},
    "Allocation": {
        "size": (2, "int"),
        "is_thread_local": (3, "bool"),
        "is_parameter": (5, "bool"),
        "memory_space": (8, "int"),
        "assigned": (9, ["Assigned"]),
        "is_constant": (12, "bool"),
    },
    "Assigned": {"buffer_id": (1, "int"), "offset": (2, "int"), "size": (3, "int")},
}


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto", package="hlo", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            is_repeated = isinstance(kind, list)
            kind = kind[0] if is_repeated else kind
            message.field.add(
                name=name,
                number=number,
                label=_Field.LABEL_REPEATED if is_repeated else _Field.LABEL_OPTIONAL,
                type=_SCALARS.get(kind, _Field.TYPE_MESSAGE),
                type_name=None if kind in _SCALARS else f".hlo.{kind}",
            )
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name.removeprefix("hlo."): each for name, each in classes.items()}


_CLASSES = _classes()
Dump = _CLASSES["Dump"]
Module = _CLASSES["Module"]
BufferAssignment = _CLASSES["BufferAssignment"]
