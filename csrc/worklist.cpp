// Cuts a GPU step's attention into tiles. thermo_engine/kernels/gpu/worklist.py says what they are.
#include <pybind11/stl.h>

#include "buffers.h"

namespace thermo {
namespace {

struct Tile {
  int32_t first_row, rows, chunk;
};

// Writes the narrow tiles to `out` and the wide ones after them, and returns how many there are of each.
std::pair<int64_t, int64_t> list_tiles(py::handle positions_in, py::handle slots_in, py::handle tables_in,
                                       int page_size, int chunk_size, int narrow_rows, int wide_rows,
                                       py::handle out_in) {
  const Array<const int32_t> positions("positions", positions_in, {kAny}), slots("slots", slots_in, {positions[0]});
  const Array<const int32_t> tables("tables", tables_in, {kAny, kAny});
  const Array<int32_t> out("out", out_in, {kAny, sizeof(Tile) / sizeof(int32_t)});
  const int32_t rows = positions[0], *position = positions.data(), *slot = slots.data();
  require(page_size > 0 && chunk_size >= page_size && wide_rows > 0, "a size is out of range");
  require(all_below(slot, rows, tables[0]) && all_below(position, rows, tables[1] * page_size), "a row has no page");

  // How many chunks each row reads, and how many of the first of them it reads together with the row before it.
  std::vector<int32_t> chunks(rows), joined(rows + 1);
  for (int32_t row = 0; row < rows; ++row) {
    chunks[row] = position[row] / chunk_size + 1;
    if (row == 0) continue;
    if (slot[row] == slot[row - 1]) {
      joined[row] = std::min(chunks[row], chunks[row - 1]);
      continue;
    }
    // A page stands for all the tokens before it too, so two slots share a whole chunk if its last page is the same.
    const int32_t *own = tables.data() + slot[row] * tables[1], *other = tables.data() + slot[row - 1] * tables[1];
    const int32_t whole = (std::min(position[row], position[row - 1]) + 1) / chunk_size, pages = chunk_size / page_size;
    for (int32_t& n = joined[row]; n < whole && own[(n + 1) * pages - 1] == other[(n + 1) * pages - 1];) ++n;
  }

  Tile* const narrow = reinterpret_cast<Tile*>(out.data());
  std::vector<Tile> wide;
  int64_t narrow_count = 0;
  const int32_t max_chunks = rows ? *std::max_element(chunks.begin(), chunks.end()) : 0;
  require(std::accumulate(chunks.begin(), chunks.end(), int64_t{0}) <= out[0], "the tiles may not fit");
  for (int32_t chunk = 0; chunk < max_chunks; ++chunk) {
    for (int32_t first = 0, count; first < rows; first += count) {
      for (count = 1; count < wide_rows && joined[first + count] > chunk;) ++count;
      if (chunks[first] <= chunk) continue;
      if (count > narrow_rows) {
        wide.push_back({first, count, chunk});
      } else {
        narrow[narrow_count++] = {first, count, chunk};
      }
    }
  }
  std::copy(wide.begin(), wide.end(), narrow + narrow_count);
  return {narrow_count, wide.size()};
}

}  // namespace

void bind_worklist(py::module_& module) { module.def("list_tiles", list_tiles); }

}  // namespace thermo
