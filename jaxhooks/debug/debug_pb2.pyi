from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Report(_message.Message):
    __slots__ = ("hello", "listing", "value", "steps_done", "delivery")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    LISTING_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    STEPS_DONE_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    listing: Listing
    value: Value
    steps_done: int
    delivery: Delivery
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., listing: _Optional[_Union[Listing, _Mapping]] = ..., value: _Optional[_Union[Value, _Mapping]] = ..., steps_done: _Optional[int] = ..., delivery: _Optional[_Union[Delivery, _Mapping]] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("plan", "read", "release")
    PLAN_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    plan: Plan
    read: Read
    release: bool
    def __init__(self, plan: _Optional[_Union[Plan, _Mapping]] = ..., read: _Optional[_Union[Read, _Mapping]] = ..., release: bool = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("name", "steps_done")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STEPS_DONE_FIELD_NUMBER: _ClassVar[int]
    name: str
    steps_done: int
    def __init__(self, name: _Optional[str] = ..., steps_done: _Optional[int] = ...) -> None: ...

class Listing(_message.Message):
    __slots__ = ("watchables", "sources", "operations")
    class SourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    WATCHABLES_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    watchables: _containers.RepeatedCompositeFieldContainer[Watchable]
    sources: _containers.ScalarMap[str, str]
    operations: _containers.RepeatedCompositeFieldContainer[Watchable]
    def __init__(self, watchables: _Optional[_Iterable[_Union[Watchable, _Mapping]]] = ..., sources: _Optional[_Mapping[str, str]] = ..., operations: _Optional[_Iterable[_Union[Watchable, _Mapping]]] = ...) -> None: ...

class Watchable(_message.Message):
    __slots__ = ("name", "kind", "dtype", "shape", "traceback", "operation", "phase")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    traceback: _containers.RepeatedCompositeFieldContainer[Frame]
    operation: str
    phase: str
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., traceback: _Optional[_Iterable[_Union[Frame, _Mapping]]] = ..., operation: _Optional[str] = ..., phase: _Optional[str] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("file", "line", "function")
    FILE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    file: str
    line: int
    function: str
    def __init__(self, file: _Optional[str] = ..., line: _Optional[int] = ..., function: _Optional[str] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("name", "dtype", "shape", "summary", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    summary: bool
    data: bytes
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., summary: bool = ..., data: _Optional[bytes] = ...) -> None: ...

class Delivery(_message.Message):
    __slots__ = ("step", "answer", "held", "failure", "index")
    STEP_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    step: int
    answer: bool
    held: bool
    failure: str
    index: str
    def __init__(self, step: _Optional[int] = ..., answer: bool = ..., held: bool = ..., failure: _Optional[str] = ..., index: _Optional[str] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("watches", "break_steps", "break_patterns", "max_bytes")
    WATCHES_FIELD_NUMBER: _ClassVar[int]
    BREAK_STEPS_FIELD_NUMBER: _ClassVar[int]
    BREAK_PATTERNS_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    watches: _containers.RepeatedCompositeFieldContainer[Watch]
    break_steps: _containers.RepeatedScalarFieldContainer[int]
    break_patterns: _containers.RepeatedScalarFieldContainer[str]
    max_bytes: int
    def __init__(self, watches: _Optional[_Iterable[_Union[Watch, _Mapping]]] = ..., break_steps: _Optional[_Iterable[int]] = ..., break_patterns: _Optional[_Iterable[str]] = ..., max_bytes: _Optional[int] = ...) -> None: ...

class Watch(_message.Message):
    __slots__ = ("pattern", "summary", "every_steps")
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    EVERY_STEPS_FIELD_NUMBER: _ClassVar[int]
    pattern: str
    summary: bool
    every_steps: int
    def __init__(self, pattern: _Optional[str] = ..., summary: bool = ..., every_steps: _Optional[int] = ...) -> None: ...

class Read(_message.Message):
    __slots__ = ("names", "summary", "index")
    NAMES_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    summary: bool
    index: str
    def __init__(self, names: _Optional[_Iterable[str]] = ..., summary: bool = ..., index: _Optional[str] = ...) -> None: ...
