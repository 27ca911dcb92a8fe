"""Named, typed groups of values, and their translation to the flat lists that PyTorch passes.

A *record* is a class with annotated fields: a `Record` or a named tuple. A field may be a record
itself. Its annotation decides the type in the operator's schema, and how a user's value is
converted.
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    TypeAlias,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

import torch
from torch import Tensor
from typing_extensions import Self, dataclass_transform

from tilewright._adapter import dtype_name, is_autocast, is_tensor
from tilewright.torch._library import tensor


class Mark(enum.Enum):
    """What `Annotated` can add to a field's type."""

    WIDEST = "Under autocast, a record's tensors with this mark all take the widest dtype of them."
    FLOAT32 = (
        "The tensor must be float32, and is raised to that where autocast may have lowered it."
    )
    SYMBOLIC = "The integer is a length, which may vary between the calls of one compiled graph."
    PREFIXED = (
        "The inner record's names start with the field's, so that several can stand together."
    )


Widest: TypeAlias = Annotated[Tensor, Mark.WIDEST]
Float32: TypeAlias = Annotated[Tensor, Mark.FLOAT32]
Length: TypeAlias = Annotated[int, Mark.SYMBOLIC]

_FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def float_dtype(op: str, argument: str, dtype: object) -> torch.dtype:
    """A NumPy or PyTorch dtype, or its name, as PyTorch's. None means float32."""
    name = "float32" if dtype is None else dtype_name(dtype)
    if name not in _FLOATS:
        raise TypeError(f"{op}: {argument} must be float32, float16 or bfloat16, got {name}")
    return _FLOATS[name]


def _promoted(operands: list[Tensor], at_least: torch.dtype) -> list[Tensor]:
    """Under autocast, gives floats the widest of their dtypes and `at_least`."""
    if not is_autocast(operands[0]) or not all(t.is_floating_point() for t in operands):
        return operands
    dtype = at_least
    for operand in operands:
        dtype = torch.promote_types(dtype, operand.dtype)
    return [operand.to(dtype) for operand in operands]


def _in_float32(op: str, argument: str, value: object) -> Tensor:
    converted = tensor(op, argument, value)
    if converted.dtype == torch.float32:
        return converted
    return _promoted([converted], torch.float32)[0]


def length(op: str, argument: str, value: object) -> int:
    """Users often give a length as a tensor, such as `index.max() + 1`."""
    is_float_tensor = isinstance(value, Tensor) and value.is_floating_point()
    # Whatever is not an integer is left for the operator to refuse.
    return int(value) if is_tensor(value) and not is_float_tensor else cast(int, value)


def _truth(op: str, argument: str, value: object) -> bool:
    return bool(value)


# From the operator's name, the argument's name and the user's value to what the schema accepts.
Conversion: TypeAlias = Callable[[str, str, Any], object]

# The annotations that an operator can use, each with its type in a schema and its conversion.
_TYPES: dict[object, tuple[str, Conversion | None]] = {
    Tensor: ("Tensor", tensor),
    Widest: ("Tensor", tensor),
    Float32: ("Tensor", _in_float32),
    list[Tensor]: ("Tensor[]", None),
    int: ("int", None),
    Length: ("SymInt", length),
    float: ("float", None),
    bool: ("bool", _truth),
    str: ("str", None),
    torch.dtype: ("ScalarType", float_dtype),
}


def _plain(annotation: object) -> tuple[object, bool]:
    """The annotation without `| None`, and whether it had that. A choice of names is a `str`."""
    is_optional = get_origin(annotation) in (Union, UnionType)
    if is_optional:
        (annotation,) = set(get_args(annotation)) - {NoneType}
    return str if get_origin(annotation) is Literal else annotation, is_optional


def schema_type(annotation: object) -> str:
    """How a schema spells the type of an argument, of a result, or of a tuple of results."""
    if get_origin(annotation) is tuple:
        return f"({', '.join(map(schema_type, get_args(annotation)))})"
    plain, is_optional = _plain(annotation)
    return _TYPES[plain][0] + "?" * is_optional


class Argument(NamedTuple):
    """One value in the flat list."""

    name: str
    """In the schema, such as "b_data"."""
    label: str
    """In messages, such as "b.data"."""
    annotation: object


class _Field(NamedTuple):
    """One field of a record. It is either an inner record or a single value."""

    name: str
    label: str
    start: int
    """The position of its first value in the record's flat list."""
    inner: "Layout | None" = None
    conversion: Conversion | None = None
    is_optional: bool = False


def _field_names(kind: object) -> list[str]:
    """Empty for a type that is not a record."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ()))


class Layout:
    """Where each value of one class of record lies in the flat list."""

    def __init__(self, kind: type, prefix: str = "") -> None:
        self.kind = kind
        self.arguments: list[Argument] = []
        self._fields: list[_Field] = []
        annotations = get_type_hints(kind, include_extras=True)
        for name in _field_names(kind):
            self._add(name, prefix, annotations[name])
        self.field_count = len(self._fields)
        self._is_flat = all(field.inner is None for field in self._fields)
        self._widest = [i for i, f in enumerate(self._fields) if annotations[f.name] == Widest]
        self.positions = {argument.name: i for i, argument in enumerate(self.arguments)}
        self.tensor_positions = [
            position
            for position, argument in enumerate(self.arguments)
            if _plain(argument.annotation)[0] in (Tensor, Widest, Float32)
        ]

    def _add(self, name: str, prefix: str, annotation: Any) -> None:
        label, start = prefix + name, len(self.arguments)
        if Mark.PREFIXED in get_args(annotation):
            annotation, prefix = get_args(annotation)[0], f"{label}."
        if _field_names(annotation):
            inner = Layout(annotation, prefix)
            self._fields.append(_Field(name, label, start, inner))
            self.arguments += inner.arguments
        else:
            plain, is_optional = _plain(annotation)
            self._fields.append(_Field(name, label, start, None, _TYPES[plain][1], is_optional))
            self.arguments.append(Argument(label.replace(".", "_"), label, annotation))

    def flatten(self, record: object) -> list[Any]:
        values = []
        for name, _, _, inner, _, _ in self._fields:
            if inner is None:
                values.append(getattr(record, name))
            else:
                values += inner.flatten(getattr(record, name))
        return values

    def gather(self, values: Sequence[object]) -> Any:
        """The record whose flat list is `values`."""
        if self._is_flat:
            return self.kind(*values)
        return self.kind(
            *[
                values[at]
                if inner is None
                else inner.gather(values[at : at + len(inner.arguments)])
                for _, _, at, inner, _, _ in self._fields
            ]
        )

    def convert(self, op: str, given: Sequence[Any]) -> Any:
        """A record of what the user gave to the function `op`, with a tuple for an inner record."""
        values = list(given)
        for i, (_, label, _, inner, conversion, is_optional) in enumerate(self._fields):
            if inner is not None:
                values[i] = inner.convert(op, values[i])
            elif conversion is not None and not (is_optional and values[i] is None):
                values[i] = conversion(op, label, values[i])
        operands = [values[i] for i in self._widest]
        if operands and any(operand.dtype != operands[0].dtype for operand in operands):
            for i, wider in zip(self._widest, _promoted(operands, operands[0].dtype), strict=True):
                values[i] = wider
        return self.kind(*values)


@dataclass_transform()
class Record:
    """A dataclass that knows its `Layout`."""

    layout: ClassVar[Layout]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(cls, eq=False)
        cls.layout = Layout(cls)

    @classmethod
    def convert(cls, op: str, *given: object) -> Self:
        """Like the constructor, for values as a user gives them to the function `op`."""
        record: Self = cls.layout.convert(op, given)
        return record

    def labelled_tensors(self) -> dict[str, Tensor]:
        """The tensors that it holds, under the names that messages give them."""
        values, arguments = self.layout.flatten(self), self.layout.arguments
        held = [i for i in self.layout.tensor_positions if values[i] is not None]
        return {arguments[i].label: values[i] for i in held}
