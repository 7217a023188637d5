// N-gram counts of one prompt and its traces: for each context that has occurred, the tokens that followed it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace thermo {

// Tables by token have this many entries. Two tokens seldom meet in one, and that could only spoil a guess.
constexpr int kTokenBins = 4096;
inline int bin_of(int32_t token) { return token & (kTokenBins - 1); }

// The most frequent tokens after one context, in order. A new one takes the last place.
struct Continuations {
  static constexpr int kPlaces = 4;

  uint32_t hash;
  int32_t tokens[kPlaces];
  uint8_t counts[kPlaces], total;  // A free entry has a total of 0.
  uint8_t latest_place;            // The latest continuation: its place, whose it was, and when.
  uint16_t latest_trace;
  uint32_t latest_time;

  void add(int32_t token, uint16_t trace, uint32_t time) {
    if (total == UINT8_MAX) {
      total = UINT8_MAX / 2 + 1;
      for (uint8_t& count : counts) count = (count + 1) / 2;
    }
    int place = 0;
    while (place < kPlaces - 1 && counts[place] && tokens[place] != token) ++place;
    const uint8_t count = (tokens[place] == token ? counts[place] : 0) + 1;
    for (; place && count >= counts[place - 1]; --place) {
      tokens[place] = tokens[place - 1], counts[place] = counts[place - 1];
    }
    tokens[place] = token, counts[place] = count, ++total;
    latest_place = place, latest_trace = trace, latest_time = time;
  }
};

// A hash table by context. It grows up to a limit, and where there is no room the rarer context is replaced.
class Ngrams {
 public:
  static constexpr size_t kMaxBytes = 128 << 20;

  int64_t prompt_length = 0;
  std::vector<int64_t> counted;  // For each trace, how many of its tokens are in the table, the prompt's included.
  uint32_t time = 0;             // How many tokens have been added.
  std::array<uint32_t, kTokenBins> last_seen{};

  size_t bytes() const { return buckets_.size() * sizeof(Bucket); }
  void prefetch(uint32_t hash) const { __builtin_prefetch(&buckets_[hash >> shift_]); }

  // An entry with no counts, if the context has not occurred.
  const Continuations& find(uint32_t hash) const {
    static constexpr Continuations kNone{};
    const Continuations* entries = buckets_[hash >> shift_].entries;
    const Continuations* entry = entries + (entries[0].hash != hash);
    return *(entry->hash == hash ? entry : &kNone);
  }

  template <size_t N>
  void add(const std::array<uint32_t, N>& hashes, int32_t token, uint16_t trace) {
    if (used_ > buckets_.size() / 2 && bytes() < kMaxBytes) grow();
    last_seen[bin_of(token)] = ++time;
    for (const uint32_t hash : hashes) place(hash).add(token, trace, time);
  }

 private:
  struct alignas(64) Bucket {
    Continuations entries[2];
  };

  Continuations& place(uint32_t hash) {
    auto& [first, second] = buckets_[hash >> shift_].entries;
    if (first.hash == hash) return first;
    if (second.hash == hash) return second;
    const bool keep_first =
        first.total != second.total ? first.total > second.total : first.latest_time > second.latest_time;
    Continuations& entry = keep_first ? second : first;
    used_ += !entry.total;
    entry = {};
    entry.hash = hash;
    return entry;
  }

  void grow() {
    std::vector<Bucket> old(2 * buckets_.size());
    old.swap(buckets_);
    --shift_, used_ = 0;
    for (const Bucket& bucket : old) {
      for (const Continuations& entry : bucket.entries) {
        if (entry.total) place(entry.hash) = entry;
      }
    }
  }

  std::vector<Bucket> buckets_ = std::vector<Bucket>(1024);
  int shift_ = 22;
  size_t used_ = 0;
};

}  // namespace thermo
