from tilewright import _core


def set_num_threads(n: int) -> None:
    """Sets how many CPU threads the operators may use. Results do not depend on it.

    With 0, the default, OpenMP decides: it follows `OMP_NUM_THREADS` and `torch.set_num_threads`.
    """
    _core.set_num_threads(n)
