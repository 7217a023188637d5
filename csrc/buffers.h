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

inline bool all_below(const int32_t* indices, int64_t count, int64_t limit) {
  uint32_t largest = 0;  // A negative index becomes a huge one. With no early exit, the loop is vectorised.
  for (int64_t i = 0; i < count; ++i) largest = std::max<uint32_t>(largest, indices[i]);
  return count == 0 || largest < std::min<int64_t>(limit, INT32_MAX);
}

// A C-contiguous array of T, writable unless T is const, held for as long as this object lives. None gives a null one.
// Both 16-bit types travel as int16, since NumPy has no bfloat16.
template <class T>
class Array {
 public:
  Array(const char* name, py::handle object, std::initializer_list<int64_t> shape, bool optional = false) {
    if (optional && object.is_none()) return;
    const int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (std::is_const_v<T> ? 0 : PyBUF_WRITABLE);
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) throw py::error_already_set();
    const char* letters = std::is_floating_point_v<T> ? "f" : "hilq";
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

// Calls body(T{}) with the element type of stored weights or pages: float, or the 16-bit type given.
template <class Narrow, class Body>
void with_element_type(py::handle stored, const Body& body) {
  Py_buffer view;
  if (PyObject_GetBuffer(stored.ptr(), &view, PyBUF_STRIDES) != 0) throw py::error_already_set();
  const bool wide = view.itemsize == sizeof(float);
  PyBuffer_Release(&view);
  wide ? body(float{}) : body(Narrow{});
}

template <class T>
struct MatrixArray : Array<T> {
  MatrixArray(py::handle object, int64_t depth)
      : Array<T>("matrix", object, {kAny, 2, ceil_div(depth, kSide), kBlock}) {}
  Matrix<T> get() const { return {this->data(), (*this)[0], (*this)[2]}; }
};

template <class T>
struct CacheArray : Array<T> {
  CacheArray(py::handle object, int64_t head_dim)
      : Array<T>("cache", object, {kAny, kAny, 2, 2 * ceil_div(head_dim, 2 * kSide), kBlock}) {
    require((*this)[1] > 0 && head_dim > 0, "the cache has no heads");
  }
  Cache<T> get() const { return {this->data(), (*this)[0], (*this)[1], (*this)[3]}; }
};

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
