"""One seed's call."""

import re
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

import tilewright as tw
from mhc_formulas import as_tuple
from random_calls import experts, finite, graph, mhc, mx, scatter, softmax
from random_calls.draw import F64, Draw, is_float
from random_calls.memory import Memory, to_numpy
from random_calls.spoil import spoiled, unwritable
from tilewright import _core

FAMILIES = softmax, finite, mhc, scatter, graph, mx, experts
OPERATORS = [operator for family in FAMILIES for operator in family.OPERATORS]
ERRORS = TypeError, ValueError, IndexError
MACHINE = _core.machine_info()


@contextmanager
def any_machine(draw, isa):
    """Small tensors reach the paths of large ones. Only `isa` may change a result's bits."""
    settings = {
        _core.set_bytes_per_worker: draw.pick([1, 1, 128 << 10]),
        _core.set_fast_memory: draw.pick([256 << 10, 512 << 10, 2 << 20]),
        _core.set_streaming_bytes: draw.pick([0, 8 << 20]),
    }
    before = {change: change(value) for change, value in settings.items()}
    _core.use_isa(isa)
    tw.set_num_threads(draw.pick([1, 1, 2, 2, 3, 7]))
    try:
        yield
    finally:
        tw.set_num_threads(0)
        _core.use_isa(MACHINE["isa"])
        for change, value in before.items():
            change(value)


def bits_of(array):
    """All NaNs count as one."""
    if is_float(array.dtype):
        array = array.astype(F64)
        array[np.isnan(array)] = np.nan
    return array.tobytes()


class Outcome(NamedTuple):
    results: list
    incoming: list
    """The gradients that the results were given."""
    gradients: list

    def bits(self):
        return [bits_of(array) for array in (*self.results, *self.gradients)]


class Trial:
    def __init__(self, seed):
        self.seed = seed
        self.draw = draw = Draw(seed)
        self.operator = OPERATORS[seed % len(OPERATORS)]
        self.kind = draw.pick(["valid"] * 13 + ["repeated"] * 3 + ["bad"] * 3 + ["starved"])
        self.case = case = self.operator(draw)
        self.for_torch = draw.chance(0.4)
        self.leaves = []
        if self.for_torch and case.arguments.get("out") is None and draw.chance(0.8):
            self.leaves = [name for name in case.differentiable if draw.chance(0.8)]
        self.changes = {}
        isas = MACHINE["supported_isas"]  # one draw, however many, so that seeds suit any CPU
        self.isa = isas[int(draw.uniform(0, 1) ** 0.6 * len(isas))]

    def __str__(self):
        def show(value):
            is_array = isinstance(value, np.ndarray)
            return f"{value.dtype}{list(value.shape)}" if is_array else repr(value)

        arguments = (f"{k}={show(v)}" for k, v in (self.case.arguments | self.changes).items())
        library = f"PyTorch, gradients {self.leaves}" if self.for_torch else "NumPy"
        call = f"{self.operator.__name__}({', '.join(arguments)})"
        return f"{self.kind} {call}; {library}; {self.isa}; changed {list(self.changes)}"

    def run(self):
        """Raises if anything is amiss. Returns what became of the call."""
        if self.kind == "bad":
            return self._with_memory(self._spoil)
        outcome = self.call()
        if outcome is None:
            return "out of memory"
        self.judge(outcome)
        if self.kind == "repeated":
            assert outcome.bits() == self.call().bits(), "the bits depend on the machine"
        return "forward and backward" if self.leaves else "forward"

    def call(self):
        """An Outcome, or None if memory was refused."""
        return self._with_memory(self._call)

    def judge(self, outcome):
        got = outcome.results
        wanted = self.case.results(got) if callable(self.case.results) else self.case.results
        for i, (array, want) in enumerate(zip(got, wanted, strict=True)):
            want.check(array, f"result {i}")
        if self.leaves:
            wanted = self.case.gradients(got, *outcome.incoming)
            for name, gradient in zip(self.leaves, outcome.gradients, strict=True):
                wanted[name].check(gradient, f"the gradient of {name}")

    def _with_memory(self, step):
        """The layouts are the same each time, and the machine is not."""
        memory = Memory(Draw(f"layouts {self.seed}"), self.for_torch)
        with any_machine(self.draw, self.isa):
            outcome = step(memory)
        memory.release()
        return outcome

    def _place(self, memory):
        """Returns the tensors, and the names under which those that may be written were placed."""
        tensors, first_names, written = {}, {}, set()
        for name, value in (self.case.arguments | self.changes).items():
            if isinstance(value, np.ndarray):
                first = first_names.setdefault(id(value), name)
                value = memory.place(name, value) if first == name else tensors[first]
                written |= {first} if name in self.case.written else set()
                if name in self.leaves and value.is_floating_point():
                    value.requires_grad_()
            tensors[name] = value
        return tensors, written

    def _call(self, memory):
        tensors, written = self._place(memory)
        draw, grads, gradients = Draw(f"gradients {self.seed}"), [], []
        draw.has_special_values = self.draw.has_special_values
        try:
            with memory.serving(draw.integer(0, 4) if self.kind == "starved" else None):
                results = as_tuple(self.case.function(**tensors))
                got = [to_numpy(result) for result in results]
                if self.leaves:
                    floats = [i for i, array in enumerate(got) if is_float(array.dtype)]
                    grads = [draw.floats(got[i].shape, got[i].dtype, large=3) for i in floats]
                    gradients = torch.autograd.grad(
                        [results[i] for i in floats],
                        [tensors[name] for name in self.leaves],
                        [memory.place(f"grad {i}", grad) for i, grad in enumerate(grads)],
                    )
        except MemoryError:
            if not memory.was_refused:
                raise
            memory.check(written=())
            return None
        memory.check(written)
        assert tensors.get("out") is None or results[0] is tensors["out"], "out is not returned"
        return Outcome(got, grads, [to_numpy(gradient) for gradient in gradients])

    def _spoil(self, memory):
        out = self.case.arguments.get("out")
        if not self.for_torch and out is not None and out.size > 1 and self.draw.chance(0.3):
            tensors, written = self._place(memory)
            self.changes, is_wrong = {"out": unwritable(self.draw, tensors)}, True
            tensors |= self.changes
        else:
            self.changes, is_wrong = spoiled(self.draw, self.case)
            tensors, written = self._place(memory)
        try:
            with memory.serving():
                self.case.function(**tensors)
        except ERRORS as error:
            if not re.match(r"\w+: ", str(error)):
                raise AssertionError("the message does not name the operator") from error
            memory.check(written=())
            return "refused"
        assert not is_wrong, "it was not refused"
        memory.check(written)
        return "altered, but still valid"
