"""What is derived from an operator's one description: schema, gradients' order, twin and stub."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path
from typing import Annotated, NamedTuple

import pytest
import torch
from torch import Tensor

import tilewright as tw
from tilewright import _core, _torch_private
from tilewright.torch._library import DISPATCHED
from tilewright.torch._operator import Operator, dense_like
from tilewright.torch._records import Length, Mark

ROOT = Path(__file__).parents[2]


class Line(NamedTuple):
    slope: Tensor
    power: Length
    offset: Tensor | None


class Affine(Operator[Tensor], name="affine_for_tests"):
    """Its backward pass names the gradients out of order, and forgets that of the offset."""

    x: Tensor
    line: Annotated[Line, Mark.PREFIXED]

    def kernel(self) -> Tensor:
        result = self.x * self.line.slope**self.line.power
        return result if self.line.offset is None else result + self.line.offset

    def fake(self) -> Tensor:
        return dense_like(self.x)

    def backward(self, grad):
        slope, power, _ = self.line
        return {
            "line_slope": grad * self.x * power * slope ** (power - 1),
            "x": grad * slope**power,
        }


def leaf(value):
    return torch.tensor([value], requires_grad=True)


def test_the_fields_give_the_schema():
    assert str(torch.ops.tilewright.affine_for_tests.default._schema) == (
        "tilewright::affine_for_tests"
        "(Tensor x, Tensor line_slope, SymInt line_power, Tensor? line_offset) -> Tensor"
    )


def test_gradients_reach_their_inputs_by_name():
    x, slope = leaf(5.0), leaf(3.0)
    Affine(x, Line(slope, 2, None)).call().backward()
    assert (x.grad.item(), slope.grad.item()) == (9, 30)


@pytest.mark.filterwarnings("ignore")  # the compiler's own deprecations
def test_only_a_graph_that_cannot_be_asked_for_gradients_leaves_autograd_out():
    class Model(torch.nn.Module):
        def forward(self, x):
            return Affine(x, Line(torch.tensor([3.0]), 2, None)).call()

    called = []

    def backend(graph, inputs):
        called.extend(str(n.target) for n in graph.graph.nodes if "affine" in str(n.target))
        return graph

    compiled, x = torch.compile(Model(), backend=backend, fullgraph=True), leaf(5.0)
    with torch.no_grad():
        assert compiled(x).item() == 45
        exported = torch.export.export(Model(), (x,), strict=True).module()
    for model in (compiled, exported):
        assert torch.autograd.grad(model(x), x)[0].item() == 9
    # Inside torch.compile, PyTorch 2.11 always says that it is exporting.
    exporting = torch.compile(lambda x: (x + 1, torch.compiler.is_exporting()), backend="eager")
    assert ["_inference" in name for name in called] == [not exporting(x)[1], False]


def test_a_gradient_that_was_left_out_is_an_error_and_never_zero():
    result = Affine(leaf(5.0), Line(leaf(3.0), 2, leaf(1.0))).call()
    with pytest.raises(NotImplementedError, match="affine_for_tests has no derivative"):
        result.backward()


def test_autograd_notices_a_write_to_a_saved_tensor_of_an_inner_record():
    slope = torch.ones(1)
    result = Affine(leaf(5.0), Line(slope, 2, None)).call()
    slope += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def test_a_call_with_gradients_enters_the_extension_once():
    x, entered = torch.ones(2, requires_grad=True), []
    direct = _core.softmax_grad
    tw.softmax_grad(x, x)  # The extension learns PyTorch's types from the first tensor it sees.

    def counted(*arguments):
        entered.append(arguments)
        return direct(*arguments)

    counted.__name__ = direct.__name__
    assert tw._dispatch.routed(counted)(x, x, -1, None).grad_fn is not None
    assert not entered  # The operator's kernel calls `direct`, with no attempt before it.


def test_a_twin_takes_the_arguments_of_the_extensions_function():
    stub = ast.parse((ROOT / "python/tilewright/_core.pyi").read_text("utf-8"))
    exported = {
        function.name: [argument.arg for argument in function.args.posonlyargs]
        for function in stub.body
        if isinstance(function, ast.FunctionDef)
    }
    operators = {operator.name: operator for operator in Operator.__subclasses__()}
    for name, twin in DISPATCHED.items():
        spec, wanted = inspect.getfullargspec(twin), exported[name]
        if not spec.args:  # `with_twin` has derived it.
            fields = list(inspect.signature(operators[name]).parameters)
            assert wanted in (fields, [*fields, "out"]), name
        else:
            assert spec.args == (wanted[: len(spec.args)] if spec.varargs else wanted), name


def test_the_stub_is_that_of_the_extension():
    pytest.importorskip("nanobind")
    subprocess.run([sys.executable, ROOT / "tools/write_stub.py", "--check"], check=True)


def test_a_private_name_that_pytorch_has_dropped_is_reported(monkeypatch):
    monkeypatch.delattr(torch.amp.GradScaler, "_unscale_grads_")
    with pytest.raises(ImportError, match=r"needs torch\.amp\.GradScaler\._unscale_grads_, which"):
        _torch_private.require_grad_scaler_hooks()
