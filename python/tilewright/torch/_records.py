"""Named, typed groups of values, and their translation to the flat lists that PyTorch passes.

A *record* is a class with annotated fields: a `Record` or a named tuple. A field may be a record
itself. Its annotation decides the type in the operator's schema, and how a user's value is
converted.
"""

import dataclasses
import enum
import functools
import operator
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


def _promoted(operands: list[Tensor]) -> list[Tensor]:
    """Under autocast, gives floats the widest of their dtypes."""
    dtypes = {operand.dtype for operand in operands}
    if len(dtypes) == 1 or not is_autocast(operands[0]):
        return operands
    if not all(dtype.is_floating_point for dtype in dtypes):
        return operands
    widest = functools.reduce(torch.promote_types, dtypes)
    return [operand.to(widest) for operand in operands]


def _in_float32(op: str, argument: str, value: object) -> Tensor:
    given = tensor(op, argument, value)
    is_narrow = given.is_floating_point() and given.itemsize == 2
    return given.float() if is_narrow and is_autocast(given) else given


def integer(op: str, argument: str, value: Any) -> int:
    """Users often give one as a tensor, such as `index.max() + 1`."""
    if isinstance(value, (int, torch.SymInt)):
        return cast(int, value)
    # The dispatcher would round a float tensor down. `index` refuses whatever is not an integer,
    # but torch.compile cannot trace it on a tensor.
    is_float_tensor = isinstance(value, Tensor) and value.is_floating_point()
    return int(value) if is_tensor(value) and not is_float_tensor else operator.index(value)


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
    int: ("int", integer),
    Length: ("SymInt", integer),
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
    path: str
    """The attributes that lead to it from the record, such as "saved.b.data"."""
    annotation: object


class _Inner(NamedTuple):
    """A field that is a record itself."""

    position: int
    """Among the fields."""
    values: slice
    """Where its values lie in the flat list of the outer record."""
    layout: "Layout"


class _Converted(NamedTuple):
    """A field whose value may need converting when a user gives it."""

    position: int
    label: str
    conversion: Conversion
    is_optional: bool


def _field_names(kind: object) -> list[str]:
    """Empty for a type that is not a record."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ()))


class Layout:
    """Where each value of one class of record lies in the flat list.

    Every call through the dispatcher translates several times, so the work is prepared here.
    """

    def __init__(self, kind: type, prefix: str = "") -> None:
        self.kind, self.fields = kind, _field_names(kind)
        self.arguments: list[Argument] = []
        self._inners: list[_Inner] = []
        self._converted: list[_Converted] = []
        annotations = get_type_hints(kind, include_extras=True)
        for position, name in enumerate(self.fields):
            self._add(position, name, prefix, annotations[name])
        self._widest = [i for i, name in enumerate(self.fields) if annotations[name] == Widest]
        paths = [argument.path for argument in self.arguments]
        # For a single path, an attrgetter would return no tuple.
        self._read_all = operator.attrgetter(*paths) if len(paths) > 1 else None
        self.positions = {argument.name: i for i, argument in enumerate(self.arguments)}
        self.tensor_positions = [
            position
            for position, argument in enumerate(self.arguments)
            if _plain(argument.annotation)[0] in (Tensor, Widest, Float32)
        ]

    def _add(self, position: int, name: str, prefix: str, annotation: Any) -> None:
        label, start = prefix + name, len(self.arguments)
        if Mark.PREFIXED in get_args(annotation):
            annotation, prefix = get_args(annotation)[0], f"{label}."
        if _field_names(annotation):
            inner = Layout(annotation, prefix)
            self.arguments += [a._replace(path=f"{name}.{a.path}") for a in inner.arguments]
            self._inners.append(_Inner(position, slice(start, len(self.arguments)), inner))
            return
        self.arguments.append(Argument(label.replace(".", "_"), label, name, annotation))
        plain, is_optional = _plain(annotation)
        if conversion := _TYPES[plain][1]:
            self._converted.append(_Converted(position, label, conversion, is_optional))

    def flatten(self, record: object) -> Sequence[Any]:
        # The attrgetter is much the faster, but torch.compile cannot trace it.
        if not torch.compiler.is_dynamo_compiling() and self._read_all is not None:
            return self._read_all(record)
        values = [getattr(record, name) for name in self.fields]
        for position, _, inner in reversed(self._inners):
            values[position : position + 1] = inner.flatten(values[position])
        return values

    def gather(self, values: Sequence[object]) -> Any:
        """The record whose flat list is `values`."""
        if not self._inners:
            return self.kind(*values)
        fields = list(values)
        for _, span, inner in reversed(self._inners):
            fields[span] = [inner.gather(values[span])]
        return self.kind(*fields)

    def convert(self, op: str, given: Sequence[Any]) -> Any:
        """A record of what the user gave to the function `op`, with a tuple for an inner record."""
        fields = list(given)
        for position, label, conversion, is_optional in self._converted:
            if not (is_optional and fields[position] is None):
                fields[position] = conversion(op, label, fields[position])
        for position, _, inner in self._inners:
            fields[position] = inner.convert(op, fields[position])
        if self._widest:
            operands = _promoted([fields[position] for position in self._widest])
            for position, operand in zip(self._widest, operands, strict=True):
                fields[position] = operand
        return self.kind(*fields)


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
