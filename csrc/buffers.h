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

  // For a vector of indices.
  bool all_below(int64_t limit) const {
    return std::all_of(data(), data() + (*this)[0], [=](int64_t value) { return 0 <= value && value < limit; });
  }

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

// A step's positions and page tables, copied and checked once for all its layers.
class StepRows {
 public:
  StepRows(py::handle positions_in, py::handle sequences_in, py::handle tables_in) {
    const Array<const int32_t> positions("positions", positions_in, {kAny});
    const Array<const int32_t> sequences("sequences", sequences_in, {positions[0]});
    const Array<const int32_t> tables("tables", tables_in, {kAny, kAny});
    width_ = tables[1];
    require(sequences.all_below(tables[0]), "a row names a sequence that has no page table");
    require(positions.all_below(width_ * kSide), "a position lies outside its page table");
    positions_.assign(positions.data(), positions.data() + positions[0]);
    sequences_.assign(sequences.data(), sequences.data() + positions[0]);
    tables_.assign(tables.data(), tables.data() + tables[0] * width_);

    std::vector<int64_t> checked(tables[0]);
    for (size_t row = 0; row < positions_.size(); ++row) {
      for (int64_t& i = checked[sequences_[row]]; i <= positions_[row] / kSide; ++i) {
        const int32_t page = tables_[sequences_[row] * width_ + i];
        require(page >= 0, "a page number is negative");
        last_page_ = std::max(last_page_, page);
      }
    }
  }

  int64_t count() const { return positions_.size(); }

  Rows within(int64_t pages) const {
    require(last_page_ < pages, "a page number lies outside the cache");
    return {count(), width_, positions_.data(), sequences_.data(), tables_.data()};
  }

 private:
  std::vector<int32_t> positions_, sequences_, tables_;
  int64_t width_;
  int32_t last_page_ = -1;
};

}  // namespace thermo
