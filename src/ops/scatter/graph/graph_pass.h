// The passes over a sorted graph that a back end offers, from which `aggregate` and its gradients
// are put together. A *node* is a segment of edges, a *neighbour* is the other end of one of those
// edges, and a *message* is a source's row of x times an edge's weight.
#pragma once

#include <cstddef>
#include <span>

#include "core/arithmetic.h"
#include "ops/back_ends.h"
#include "tilewright/dtype.h"

namespace tilewright::scatter {

/// The edges of each node in one direction, in the caller's order. `Graph::edges` holds the links
/// of the targets, and then those of the sources.
struct Adjacency {
  const int64_t* offsets;  ///< Node n has the positions offsets[n] .. offsets[n + 1] - 1.

  /// A *link* for each position: the neighbour, and then the caller's number for the edge.
  const void* links;
  DType dtype;  ///< Of those two numbers.
  int64_t nodes;
  int64_t edges;
};

/// A tensor with a row for each node or edge, and no gaps within a row.
struct GraphRows {
  std::byte* first = nullptr;  ///< Null for an operand that is absent or empty.
  int64_t stride = 0;          ///< In bytes.
};

struct GraphPass {
  /// The first four kinds write a row for each node, and the last two a row for each edge. A
  /// message *wins* if, rounded to the dtype, it equals its target's result.
  enum class Kind : std::uint8_t {
    sum,           ///< The sum of weight * gathered.
    extreme,       ///< The largest or the smallest weight * gathered.
    shares,        ///< `grad`, divided by the ties. It gathers x, and `own` is the result.
    winners,       ///< The sum of weight * shares over wins. It gathers the result; `own` is x.
    dots,          ///< The dot product of `grad` and the gathered x, for each head.
    winning_dots,  ///< The same with `shares`, over wins. `own` is the result.
  };

  Kind kind;
  DType dtype;  ///< Of every tensor but the shares, which have its `real_dtype`.
  Adjacency by;
  int64_t width;
  int64_t heads;       ///< The weights of an edge.
  int64_t head_width;  ///< The columns that share a weight.
  GraphRows out;
  GraphRows gathered;  ///< The neighbours' rows.
  GraphRows weight;
  GraphRows own = {};  ///< The nodes' rows.
  GraphRows grad = {};
  GraphRows shares = {};  ///< What each winner gets of its target's gradient.
  bool smallest = false;

  /// A mean divides by the number of its node's edges.
  bool divides = false;

  /// A mean's gradient divides each term by the number of its neighbour's edges, which these give.
  const int64_t* neighbour_offsets = nullptr;

  bool writes_edges() const { return kind == Kind::dots || kind == Kind::winning_dots; }
};

// The drivers, which run the passes in order.

void run(cpu::Call& call, std::span<const GraphPass> passes);
void run(cuda::Call& call, std::span<const GraphPass> passes);

}  // namespace tilewright::scatter
