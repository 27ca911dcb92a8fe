// Reads the name of an MX format, for the exports that take one.
#pragma once

#include <tuple>

#include "ops/mx/format/mx_format.h"
#include "python/call.h"

namespace tilewright::python {

inline MXFormat format_of(const Call& call, nb::handle name) {
  const auto position = [&](auto... formats) {
    return call.choice<std::size_t>("format", name, {mx::describe(formats).name...});
  };
  return mx::all_formats[std::apply(position, mx::all_formats)];
}

}  // namespace tilewright::python
