// The back ends, as an operator's header names them.
//
// An operator declares one overload of its driver for each back end that it has, with that back
// end's `Call` as the first parameter. `dispatch` chooses between them. Whatever else a back end
// needs, such as its kernels, is in the family's `on_cpu` or `on_cuda` namespace, so that the two
// may use the same names.
#pragma once

namespace tilewright::cpu {
class Call;
}

namespace tilewright::cuda {
class Call;  // NOLINT(bugprone-forward-declaration-namespace): an operator may have no CUDA driver
}
