"""The number of CPU threads, and waiting for GPUs."""

from tilewright import _core


def set_num_threads(n: int) -> None:
    """Sets how many CPU threads the operators may use. Results do not depend on it.

    With 0, the default, OpenMP decides: it follows `OMP_NUM_THREADS` and `torch.set_num_threads`.
    """
    _core.set_num_threads(n)


def synchronize() -> None:
    """Waits for the GPUs that tilewright has used. If it has used none, this does nothing.

    Raises:
        IndexError: A kernel met an index or an offset out of range. It is raised once.
        RuntimeError: A GPU failed.
    """
    _core.synchronize()
