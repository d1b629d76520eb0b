// For a kernel that `tiled.over_tiles` launches: one tile of a product, with no frame around it.
#pragma once
#include "elements.cuh"
#include "generated/Tiles.h"

struct Grid {
  u8* first;
  i64 down, across;
  template <class Code> INLINE Code& at(int row, int column) const {
    return *(Code*)(first + row * down + column * across);
  }
};

// Row 0 of a and column 0 of b are the tile's own. `rows` and `columns` are those that the product has from there on.
struct Corner {
  Grid a, b, c, out;
  int rows, columns;

  template <class Arguments, class Element> INLINE Corner(const Arguments& arguments, const Element& element)
      : a{element.in(arguments.a), arguments.tiles.a[0], arguments.tiles.a[1]},
        b{element.in(arguments.b), arguments.tiles.b[0], arguments.tiles.b[1]},
        c{element.in(arguments.c), arguments.tiles.c[0], arguments.tiles.c[1]},
        out{element.in(arguments.out), arguments.tiles.out[0], arguments.tiles.out[1]},
        rows(arguments.tiles.m - (u64)element.in(arguments.top)),
        columns(arguments.tiles.n - (u64)element.in(arguments.left)) {}
};
