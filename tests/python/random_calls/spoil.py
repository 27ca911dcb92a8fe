"""Turning a valid call into a bad one."""

import numpy as np

from random_calls.draw import F64, FLOATS, INTEGERS


def _reshaped(draw, array):
    shape = list(array.shape)
    axis = draw.integer(0, len(shape))
    if axis == len(shape):
        shape.append(2)
    else:  # by two, since a row of e2m1 may or may not end in padding
        shape[axis] += draw.pick([2, -2]) if shape[axis] > 3 else 2
    return np.resize(array, shape) if array.size > 0 else np.zeros(shape, array.dtype)


def spoiled(draw, case):
    """Changes to the arguments, and whether they are sure to be wrong."""
    if case.wrong and draw.chance(0.35):
        return draw.pick(case.wrong), True
    name, value = draw.pick(list(case.arguments.items()))
    if not isinstance(value, np.ndarray):
        if isinstance(value, int) and draw.chance(0.5):
            return {name: draw.pick([1.5, 2**70, -(2**70)])}, name not in case.free
        return {name: draw.pick(["?", b"\xff", [1], object()])}, name not in case.free
    match draw.pick(["no tensor", "complex", "13 axes", "shape", "shape", "shape", "dtype"]):
        case "no tensor":
            number = [] if name.endswith("tensor_scale") else [3]  # which may be one
            return {name: draw.pick([[1.0], *number, "x", object()])}, True
        case "complex":
            return {name: np.zeros(value.shape, np.complex64)}, True
        case "13 axes":
            return {name: value.reshape((1,) * (13 - value.ndim) + value.shape)}, True
        case "shape":
            return {name: _reshaped(draw, value)}, name not in case.free
    dtype = draw.pick([*FLOATS, F64, *INTEGERS, np.dtype(bool)])
    return {name: np.ones(value.shape, dtype)}, False


def unwritable(draw, tensors):
    """An `out` that is read-only, or shares elements with itself or with an input."""
    out = tensors["out"]
    read_only = np.broadcast_to(out, out.shape)
    longest = int(np.argmax(out.shape))
    repeated = np.broadcast_to(out[(slice(None),) * longest + (slice(1),)], out.shape)
    repeated.flags.writeable = True
    reversed_inputs = [
        np.flip(tensor)
        for name, tensor in tensors.items()
        if name != "out" and isinstance(tensor, np.ndarray)
        if (tensor.shape, tensor.dtype) == (out.shape, out.dtype)
    ]
    return draw.pick([read_only, repeated, *reversed_inputs])
