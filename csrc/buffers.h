// Python buffers as checked pointers, so that a mistake in Python is an exception and never a stray write.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "kernels.h"

namespace thermo {

namespace py = pybind11;

inline void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

constexpr int64_t kAny = -1;
constexpr int64_t kMaxSize = 4096;  // Of a head, and of a number of heads.

inline bool all_below(const int32_t* indices, int64_t count, int64_t limit) {
  uint32_t largest = 0;  // A negative index becomes a huge one. With no early exit, the loop is vectorised.
  for (int64_t i = 0; i < count; ++i) largest = std::max<uint32_t>(largest, indices[i]);
  return count == 0 || largest < std::min<int64_t>(limit, INT32_MAX);
}

// A C-contiguous array of T, writable unless T is const, held for as long as this object lives. None gives a null one.
// bfloat16 travels as int16, since NumPy does not have it.
template <class T>
class Array {
 public:
  Array(const char* name, py::handle object, std::initializer_list<int64_t> shape, bool optional = false) {
    if (optional && object.is_none()) return;
    const int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (std::is_const_v<T> ? 0 : PyBUF_WRITABLE);
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) throw py::error_already_set();
    const char* letters = std::is_floating_point_v<T> ? "f" : "Bhilq";
    bool fits = view_.itemsize == sizeof(T) && std::strlen(view_.format) == 1 &&
                std::strchr(letters, view_.format[0]) && view_.ndim == static_cast<int>(shape.size());
    for (int i = 0; fits && i < view_.ndim; ++i) fits = shape.begin()[i] == kAny || shape.begin()[i] == view_.shape[i];
    if (fits) return;
    PyBuffer_Release(&view_);
    throw py::value_error(std::string(name) + " has the wrong shape or element type");
  }
  Array(const Array&) = delete;
  ~Array() { PyBuffer_Release(&view_); }

  T* data() const { return static_cast<T*>(view_.buf); }
  int64_t operator[](int dimension) const { return view_.shape[dimension]; }

 private:
  Py_buffer view_{};
};

// Calls body(T{}) with the type of a matrix's numbers: integers if it has scales, and otherwise floats.
template <class Body>
void with_matrix_type(py::handle scales, const Body& body) {
  scales.is_none() ? body(float{}) : body(int16_t{});
}

// The same for a cache whose numbers take so many bytes.
template <class Body>
void with_cache_type(int bytes, const Body& body) {
  require(bytes == 1 || bytes == 2 || bytes == 4, "a cache's numbers take 1, 2 or 4 bytes");
  bytes == 1 ? body(int8_t{}) : bytes == 2 ? body(int16_t{}) : body(float{});
}

template <class T>
Matrix<T> checked_matrix(py::handle blocks_in, py::handle scales_in, int64_t depth) {
  const Array<T> blocks("matrix", blocks_in, {2, kAny, ceil_div(depth, kSide), kBlock});
  const Array<float> scales("scales", scales_in, {blocks[1], ceil_div(depth, kGroup), kSlab}, !kScaled<T>);
  return {blocks.data(), scales.data(), blocks[1], blocks[2]};
}

template <class T>
Cache<T> checked_cache(py::handle pages_in, int64_t kv_heads, int64_t head_dim) {
  require(0 < kv_heads && kv_heads <= kMaxSize && 0 < head_dim && head_dim <= kMaxSize,
          "a head's size is out of range");
  const Array<uint8_t> pages("cache", pages_in, {kAny, kAny});
  const Cache<T> cache{pages.data(), pages[0], pages[1], kv_heads, 2 * ceil_div(head_dim, 2 * kSide)};
  require(pages[1] >= kv_heads * cache.head_bytes() && pages[1] % sizeof(float) == 0, "a page is too small");
  return cache;
}

// A step's rows. The arrays change between replays, so their contents are checked each time that a kernel runs.
struct CheckedRows {
  Rows all;
  int64_t slots;

  CheckedRows(py::handle positions_in, py::handle slots_in, py::handle tables_in) {
    const Array<const int32_t> positions("positions", positions_in, {kAny});
    const Array<const int32_t> row_slots("slots", slots_in, {positions[0]}), tables("tables", tables_in, {kAny, kAny});
    all = {positions[0], tables[1], positions.data(), row_slots.data(), tables.data()};
    slots = tables[0];
  }

  // The first `count` rows, for a kernel that touches only the page of each row's own position.
  Rows writing(int64_t count, int64_t pages) const {
    require(all_below(all.slots, count, slots), "a row names a slot that has no page table");
    require(all_below(all.positions, count, all.width * kSide), "a position lies outside its page table");
    for (int64_t row = 0; row < count; ++row) {
      require(0 <= all.page(row) && all.page(row) < pages, "a page number lies outside the cache");
    }
    return {count, all.width, all.positions, all.slots, all.tables};
  }

  // The same, for a kernel that reads all of each row's past.
  Rows reading(int64_t count, int64_t pages) const {
    const Rows rows = writing(count, pages);
    for (int64_t row = 0; row < count; ++row) {
      const int32_t position = rows.positions[row];
      if (row + 1 < count && rows.slots[row + 1] == rows.slots[row] && rows.positions[row + 1] >= position) continue;
      require(all_below(rows.table(row), position / kSide, pages), "a page number lies outside the cache");
    }
    return rows;
  }
};

}  // namespace thermo
