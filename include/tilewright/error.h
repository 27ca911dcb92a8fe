// The exceptions that tilewright throws.
#pragma once

#include <stdexcept>

namespace tilewright {

/// The base of what operators throw. A bad argument throws before anything is written.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument has the wrong dtype.
class TypeError : public Error {
 public:
  using Error::Error;
};

/// An argument has the wrong shape, device or value, or an output overlaps something.
class ValueError : public Error {
 public:
  using Error::Error;
};

/// An index or a `dim` is out of range.
class IndexError : public Error {
 public:
  using Error::Error;
};

/// There is no usable GPU, or CUDA refused a call.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace tilewright
