// Causal attention over paged keys and values, with a temperature for each slot and head.
//
// Keys are walked in tiles fixed by absolute position, under an online softmax. Neighbouring rows whose page tables
// agree on a tile read it together, which covers a prefill, a chain of drafts and a shared prefix alike. Sharing
// changes which rows sit in registers side by side and nothing else: a key that a row may not see gets a weight of
// exactly 0.

constexpr int kTilePages = 4, kTileKeys = kTilePages * kSide;
constexpr int64_t kMaxRowsPerTask = 128;
constexpr int64_t kMaxChainRows = 8;  // A trace's last token and its drafts.

// Rows [begin, end) that read the same pages for one tile of keys.
struct Run {
  int64_t tile, begin, end;
  int keys;  // How many of the tile's keys the furthest row sees. 0 when no run is left.
  const int32_t* pages;
};

// Yields the runs of rows [begin, end), tile by tile.
struct Runs {
  const Rows& rows;
  int64_t begin, end, last_position;

  Run after(int64_t tile, int64_t row) const {
    for (;; ++row) {
      if (row == end) row = begin, ++tile;
      if (tile * kTileKeys > last_position) return {};
      if (rows.positions[row] >= tile * kTileKeys) break;
    }
    Run run{tile, row, row, 0, rows.table(row) + tile * kTilePages};
    const int64_t pages = std::min<int64_t>(kTilePages, rows.width - tile * kTilePages);
    for (; run.end < end; ++run.end) {
      const int64_t visible = rows.positions[run.end] + 1 - tile * kTileKeys;
      if (visible <= 0 || !std::equal(run.pages, run.pages + pages, rows.table(run.end) + tile * kTilePages)) break;
      run.keys = std::max<int>(run.keys, std::min<int64_t>(visible, kTileKeys));
    }
    return run;
  }
};

// One task: some rows against one KV head. A line is one query head of one row.
template <class T>
struct Attention {
  const AttentionArgs& args;
  const Cache<T>& cache;
  int64_t kv_head, first_row, group, lines;
  Strips<float> queries, outputs;
  float *totals, *peaks, *heaps;  // Per line: a Vec of partial sums of weights, the largest score, the largest scores.
  KeyBiasScores key_bias;

  static int64_t floats_per_line(const AttentionArgs& args, const Cache<T>& cache) {
    return (2 * cache.chunks + 2 + ceil_div(args.top, kSide)) * kSide;
  }

  Attention(const AttentionArgs& args, const Cache<T>& cache, int64_t kv_head, int64_t first_row, int64_t rows,
            float* scratch)
      : args(args),
        cache(cache),
        kv_head(kv_head),
        first_row(first_row),
        group(args.heads / cache.kv_heads),
        lines(rows * group),
        key_bias(args, kv_head, lines, kTilePages) {
    queries = {scratch, lines * kSide};
    outputs = queries.from(cache.chunks, 0);
    totals = outputs.at(cache.chunks, 0);
    peaks = totals + lines * kSide;
    heaps = peaks + lines;
    std::fill(scratch, peaks, 0.0f);
    std::fill(peaks, heaps + lines * args.top, -kInfinity);
  }

  int64_t query_of(int64_t line) const {
    return (first_row + line / group) * args.heads + kv_head * group + line % group;
  }

  void compute() {
    for (int64_t line = 0; line < lines; ++line) begin_line(line);
    const int64_t end = first_row + lines / group;
    const Runs runs{args.rows, first_row, end,
                    *std::max_element(args.rows.positions + first_row, args.rows.positions + end)};
    for (Run run = runs.after(0, first_row), next; run.keys; run = next) {
      next = runs.after(run.tile, run.end);
      if (key_bias.any()) key_bias.set_tile(run.tile, runs.last_position);
      const Split tiles((run.end - run.begin) * group, kTileRows);
      for (int64_t i = 0; i < tiles.parts; ++i) {
        add_tile(run, i == 0 ? next : Run{}, (run.begin - first_row) * group + tiles.begin(i), tiles.size(i));
      }
    }
    for (int64_t line = 0; line < lines; ++line) end_line(line);
  }

  // τ enters here, in float32. Scores are in base 2.
  void begin_line(int64_t line) {
    const int64_t row = first_row + line / group;
    const float full = args.tau[args.rows.slots[row] * args.heads + query_of(line) % args.heads],
                gain = args.gains[row];
    const float tau = gain == 1 ? full : 1 + gain * (full - 1);
    const float scale = kLog2E / (tau * std::sqrt(static_cast<float>(args.head_dim)));
    const float* q = args.q + query_of(line) * args.head_dim;
    for (int64_t done = 0; done < args.head_dim; done += kSide) {
      float* strip = queries.at(done / kSide, line);
      for (int i = 0; i < std::min<int64_t>(kSide, args.head_dim - done); ++i) strip[i] = q[done + i] * scale;
    }
    key_bias.set_query(line, q, scale);
  }

  void end_line(int64_t line) {
    const float scale = 1 / sum_of(load(totals + line * kSide));
    float* out = args.out + query_of(line) * args.head_dim;
    for (int64_t done = 0; done < args.head_dim; done += kSide) {
      const float* strip = outputs.at(done / kSide, line);
      for (int i = 0; i < std::min<int64_t>(kSide, args.head_dim - done); ++i) out[done + i] = strip[i] * scale;
    }
    if (args.entropy) args.entropy[query_of(line)] = entropy_of(heaps + line * args.top, args.top);
  }

  // Adds the run's keys to `count` lines, and meanwhile fetches the pages of `next`.
  void add_tile(const Run& run, const Run& next, int64_t line, int count) {
    const int pages = ceil_div(run.keys, kSide), next_pages = ceil_div(next.keys, kSide);
    const T *keys[kTilePages], *upcoming[kTilePages];
    for (int page = 0; page < kTilePages; ++page) {
      keys[page] = cache.keys(run.pages[std::min(page, pages - 1)], kv_head);
      upcoming[page] = page < next_pages ? cache.keys(next.pages[page], kv_head) : nullptr;
    }
    const auto block = [&](int64_t page, int64_t index) {
      if (upcoming[page]) prefetch(upcoming[page] + index * kBlock, kBlock);
      return keys[page] + index * kBlock;
    };

    alignas(64) float buffer[kTilePages * kTileRows * kSide];
    const Strips<float> scores{buffer, kTileRows * kSide};
    for (int page = 0; page < pages; page += 2) {
      const auto blocks = [&](int64_t chunk, int64_t half) { return block(page + half, chunk); };
      multiply<false>(count, queries.from(0, line), cache.chunks * kSide, blocks, scores.from(page, 0));
    }
    if (key_bias.any()) key_bias.add(line, count, pages, scores);
    int64_t row = first_row + line / group, head = line % group;
    for (int i = 0; i < count; ++i) {
      weigh(line + i, scores.from(0, i), args.rows.positions[row] + 1 - run.tile * kTileKeys);
      if (++head == group) head = 0, ++row;
    }
    for (int64_t chunk = 0; chunk < cache.chunks; chunk += 2) {
      const int64_t index = cache.chunks + chunk;
      const auto blocks = [&](int64_t page, int64_t half) { return block(page, index + half); };
      multiply<true>(count, scores, run.keys, blocks, outputs.from(chunk, line));
    }
  }

  // Turns one line's scores into weights relative to its peak so far, and rescales its sums if that peak rose.
  THERMO_INLINE void weigh(int64_t line, Strips<float> scores, int64_t visible) {
    const auto score = [=](int key) { return scores.at(key / kSide, 0) + key % kSide; };
    if (visible < kTileKeys) {
      THERMO_UNROLL
      for (int key = 0; key < kTileKeys; key += kLanes) {
        store(score(key), lane_numbers() < static_cast<float>(visible - key) ? load(score(key)) : splat(-kInfinity));
      }
    }
    Vec largest = splat(peaks[line]);
    THERMO_UNROLL
    for (int key = 0; key < kTileKeys; key += kLanes) largest = larger(largest, load(score(key)));
    for (int page = 0; args.entropy && page < kTilePages; ++page)
      keep_largest(heaps + line * args.top, args.top, scores.at(page, 0), kSide);

    const float peak = largest_of(largest);
    Vec total = load(totals + line * kSide);
    if (peak != peaks[line]) {
      const Vec decay = power_of_two(splat(peaks[line] - peak));
      total *= decay;
      for (int64_t i = 0; i < cache.chunks * kSide; i += kLanes) {
        float* at = outputs.at(i / kSide, line) + i % kSide;
        store(at, load(at) * decay);
      }
      peaks[line] = peak;
    }
    THERMO_UNROLL
    for (int key = 0; key < kTileKeys; key += kLanes) {
      const Vec weights = power_of_two(load(score(key)) - peak);
      store(score(key), weights);
      total += weights;
    }
    store(totals + line * kSide, total);
  }
};

// The first row from `row` on that is not inside a short chain of one slot. A task that began inside a chain would
// read the chain's keys a second time.
inline int64_t past_chain(const Rows& rows, int64_t row) {
  if (row == 0 || row == rows.count) return row;
  int64_t first = row - 1, end = row;
  const int32_t slot = rows.slots[first];
  while (first > 0 && rows.slots[first - 1] == slot && end - first <= kMaxChainRows) --first;
  while (end < rows.count && rows.slots[end] == slot && end - first <= kMaxChainRows) ++end;
  return end - first <= kMaxChainRows ? end : row;
}

template <class T>
void attend(Pool& pool, const AttentionArgs& args, const Cache<T>& cache) {
  // As many rows to a task as still leaves each thread several tasks, and the same number as the others.
  const int64_t even = pool.size() / std::gcd<int64_t>(pool.size(), cache.kv_heads);
  const int64_t wanted = pool.size() == 1 ? 1 : even * ceil_div(4 * pool.size(), even * cache.kv_heads);
  const int64_t rows_per_task = std::clamp<int64_t>(ceil_div(args.rows.count, wanted), 1, kMaxRowsPerTask);
  const Split parts(args.rows.count, rows_per_task);
  const int64_t lines = (rows_per_task + kMaxChainRows) * (args.heads / cache.kv_heads);
  const int64_t floats = lines * Attention<T>::floats_per_line(args, cache);
  float* const scratch = pool.scratch(pool.size() * floats);
  pool.run(parts.parts * cache.kv_heads, [&](int64_t task, int worker) {
    const int64_t part = task % parts.parts;
    const int64_t begin = past_chain(args.rows, parts.begin(part)), end = past_chain(args.rows, parts.begin(part + 1));
    if (begin == end) return;
    Attention<T>(args, cache, task / parts.parts, begin, end - begin, scratch + worker * floats).compute();
  });
}
