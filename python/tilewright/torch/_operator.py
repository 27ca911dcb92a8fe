"""`Operator`: one class describes an operator to PyTorch, and everything else is derived from it.

    @with_twin
    class Scale(Operator[Tensor], name="scale"):
        x: Tensor
        factor: float

        def kernel(self) -> Tensor:
            return _core.scale(self.x, self.factor, None)

        def fake(self) -> Tensor:
            return dense_like(self.x)

        def backward(self, grad: Tensor) -> Gradients:
            return {"x": Scale(grad, self.factor).call()}

An instance holds the arguments of one call. The fields give the schema and the gradients' order.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar, get_type_hints

import torch
from torch import Tensor

from tilewright._adapter import refuse_tangent
from tilewright._torch_private import is_in_forward_mode, never_compiled
from tilewright._types import Result
from tilewright.torch._library import DISPATCHED, LIBRARY
from tilewright.torch._out import copy_into, refuse_overlap
from tilewright.torch._records import Argument, Record, schema_type

# The gradients of an operator's inputs, by their names in its schema.
Gradients: TypeAlias = Mapping[str, Tensor | None]

# Autograd's `ctx`, on which any attribute can be set.
Context: TypeAlias = Any


def dense_like(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Results are row-major, whereas `torch.empty_like` would copy the strides of `like`."""
    return like.new_empty(like.shape, dtype=dtype)


def gradient_dtype(input: Tensor | None) -> torch.dtype | None:
    """The dtype of an input's gradient, or None if it needs none."""
    return input.dtype if input is not None and input.requires_grad else None


def _tensors_in(value: object) -> list[Tensor]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def _compiles_inference() -> bool:
    """Whether the graph that is being built can never be asked for a gradient.

    torch.compile builds another once gradients are on again, which an exported program cannot do.
    """
    compiler = torch.compiler
    return (
        compiler.is_dynamo_compiling()
        and not compiler.is_exporting()
        and not torch.is_grad_enabled()
    )


@never_compiled
def _refuse_tangents(op: str, arguments: Sequence[Argument], values: Sequence[object]) -> None:
    """A compiled operator would drop them silently.

    The check runs outside the graph, because tracing hides the tangents of a graph's inputs.
    """
    for argument, value in zip(arguments, values, strict=True):
        if isinstance(value, Tensor):
            refuse_tangent(f"{op}: {argument.label}", value)


class Operator(Record, Generic[Result]):
    """Defining a subclass registers it as `torch.ops.tilewright.<name>`."""

    name: ClassVar[str]
    _registered: ClassVar[Callable[..., Any]]
    _for_inference: ClassVar[Callable[..., Any]]

    in_place: ClassVar[str] = ""
    """The input, if any, that a user may also pass as `out`."""

    no_derivative: ClassVar[str] = (
        "tilewright's {name} has no derivative, so a second derivative cannot pass through it"
    )
    """The error if an input needs a gradient that `backward` does not give."""

    backward: ClassVar[Callable[..., Gradients]] = lambda saved, *grads: {}
    """Takes what `save` returned, and then the gradient of each result.

    If there are several results, the gradient of one that was not used is None.
    """

    def kernel(self) -> Result:
        """Checks the arguments, and computes the results as new, dense tensors."""
        raise NotImplementedError

    def fake(self) -> Result:
        """Empty tensors like those of `kernel`, for tracing. It need not check anything."""
        raise NotImplementedError

    def save(self, result: Result) -> Record:
        """What the backward pass reads. Autograd keeps its tensors alive until then."""
        return self

    def backward_reads_in_place(self) -> bool:
        """Whether the input that `out` may overwrite has to be copied first."""
        return torch.is_grad_enabled()

    def call(self) -> Result:
        """Runs the operator through the dispatcher, so that autograd and tracers see it."""
        values = self.layout.flatten(self)
        if torch.compiler.is_dynamo_compiling() and is_in_forward_mode():
            _refuse_tangents(self.name, self.layout.arguments, values)
        operator = type(self)._for_inference if _compiles_inference() else type(self)._registered
        result: Result = operator(*values)
        return result

    @classmethod
    def in_order(cls, gradients: Gradients, needed: Sequence[bool]) -> tuple[Tensor | None, ...]:
        """Gradients as autograd wants them. It would take a missing one for zero, so that fails."""
        ordered: list[Tensor | None] = [None] * len(cls.layout.arguments)
        for name, gradient in gradients.items():
            ordered[cls.layout.positions[name]] = gradient
        for position in cls.layout.tensor_positions:
            if needed[position] and ordered[position] is None:
                raise NotImplementedError(cls.no_derivative.format(name=cls.name))
        return tuple(ordered)

    def __init_subclass__(cls, *, name: str) -> None:
        super().__init_subclass__()
        cls.name = name
        arguments = ", ".join(f"{schema_type(a.annotation)} {a.name}" for a in cls.layout.arguments)
        results = schema_type(get_type_hints(cls.kernel)["return"])

        def define(full_name: str) -> Any:
            schema = f"{full_name}({arguments}) -> {results}"
            LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
            operator = getattr(torch.ops.tilewright, full_name).default
            # `torch.library.register_kernel` would spend seconds importing the compiler.
            LIBRARY.impl(operator, cls._run_kernel, "CompositeExplicitAutograd")
            torch.library.register_fake(operator, cls._run_fake, lib=LIBRARY)
            return operator

        cls._registered = operator = define(name)
        torch.library.register_autograd(
            operator, cls._run_backward, setup_context=cls._run_save, lib=LIBRARY
        )
        # Autograd's kernel is written in Python, and takes a quarter of a small call's time even
        # when it has nothing to record. This copy of the operator has none.
        cls._for_inference = operator = define(f"{name}_inference")
        LIBRARY.impl(operator, torch.library.fallthrough_kernel, "Autograd")

    # PyTorch calls the four methods below, with the arguments as a flat list.

    @classmethod
    def _run_kernel(cls, *values: object) -> object:
        return cls.layout.gather(values).kernel()

    @classmethod
    def _run_fake(cls, *values: object) -> object:
        results = cls.layout.gather(values).fake()
        # One meta argument is enough to bring a call here, where nothing would fill a real result.
        real = [t.device for t in _tensors_in(results) if not t.is_meta]
        for argument, value in zip(cls.layout.arguments, values, strict=True):
            if real and any(t.is_meta for t in _tensors_in(value)):
                raise ValueError(f"{cls.name}: {argument.name} must be on {real[0]}, got meta")
        return results

    @classmethod
    def _run_save(cls, ctx: Context, inputs: Sequence[object], output: object) -> None:
        saved = cls.layout.gather(inputs).save(output)
        values, tensors = list(saved.layout.flatten(saved)), []
        # Tensors go through autograd, which notices writes to them and lets hooks offload them.
        for position in saved.layout.tensor_positions:
            tensors.append(values[position])
            values[position] = None
        ctx.save_for_backward(*tensors)
        ctx.rest = saved.layout, values
        if isinstance(output, tuple):
            ctx.set_materialize_grads(False)

    @classmethod
    def _run_backward(cls, ctx: Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if len(grads) > 1 and all(grad is None for grad in grads):
            return (None,) * len(cls.layout.arguments)
        layout, rest = ctx.rest
        values = list(rest)
        for position, saved in zip(layout.tensor_positions, ctx.saved_tensors, strict=True):
            values[position] = saved
        return cls.in_order(cls.backward(layout.gather(values), *grads), ctx.needs_input_grad)


OperatorClass = TypeVar("OperatorClass", bound=type[Operator[Tensor]])


def with_twin(operator: OperatorClass) -> OperatorClass:
    """Derives the twin of an extension's function that takes the fields, and then perhaps `out`."""
    op, count = operator.name, len(operator.layout.fields)

    def derived(*arguments: object) -> Tensor:
        inputs = operator.convert(op, *arguments[:count])
        out = arguments[count] if len(arguments) > count else None
        if out is None:
            return inputs.call()
        refuse_overlap(op, out, inputs.labelled_tensors(), operator.in_place)
        if operator.in_place and inputs.backward_reads_in_place():
            setattr(inputs, operator.in_place, getattr(inputs, operator.in_place).clone())
        return copy_into(op, out, inputs.call())

    DISPATCHED[op] = derived
    return operator
