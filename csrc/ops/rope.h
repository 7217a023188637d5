// From the fused projection to attention's inputs: QK-norm, RoPE, and the write of keys and values into their pages.

inline void rotate_head(const RopeArgs& args, int64_t row, const float* x, const float* norm, float* out) {
  const int64_t half = args.head_dim / 2;
  const float *cos = args.cos + args.rows.positions[row] * half, *sin = args.sin + args.rows.positions[row] * half;
  if (norm && args.norm_first) {
    rms_norm(x, norm, args.head_dim, args.eps, out);
  } else {
    std::memcpy(out, x, args.head_dim * sizeof(float));
  }
  for (int64_t i = 0; i < half; ++i) {
    const float first = out[i], second = out[half + i];
    out[i] = first * cos[i] - second * sin[i];
    out[half + i] = second * cos[i] + first * sin[i];
  }
  if (norm && !args.norm_first) rms_norm(out, norm, args.head_dim, args.eps, out);
}

template <class T>
void rotate_and_store(Pool& pool, const RopeArgs& args, const Cache<T>& cache) {
  const int64_t size = args.head_dim, padded = cache.chunks * kSide;
  float* const scratch = pool.scratch(pool.size() * 2 * padded);
  pool.run(args.rows.count, [&](int64_t row, int worker) {
    const float* q = args.qkv + row * (args.heads + 2 * cache.kv_heads) * size;
    const float *k = q + args.heads * size, *v = k + cache.kv_heads * size;
    for (int64_t head = 0; head < args.heads; ++head) {
      rotate_head(args, row, q + head * size, args.q_norm, args.q + (row * args.heads + head) * size);
    }

    const int page = args.rows.page(row), offset = args.rows.positions[row] % kSide;
    float *key = scratch + worker * 2 * padded, *value = key + padded;
    std::memset(key, 0, 2 * padded * sizeof(float));
    for (int64_t head = 0; head < cache.kv_heads; ++head) {
      rotate_head(args, row, k + head * size, args.k_norm, key);
      std::memcpy(value, v + head * size, size * sizeof(float));
      for (int64_t chunk = 0; chunk < cache.chunks; ++chunk) {
        T *keys = cache.keys(page, head) + chunk * kBlock, *values = cache.values(page, head) + chunk * kBlock;
        T narrow_key[kSide], narrow_value[kSide];
        for (int i = 0; i < kSide; ++i) narrow_key[i] = narrow<T>(key[chunk * kSide + i]);
        for (int i = 0; i < kSide; ++i) narrow_value[i] = narrow<T>(value[chunk * kSide + i]);
        for (int i = 0; i < kSide; ++i) keys[block_index<T>(i, offset)] = narrow_key[i];
        for (int i = 0; i < kSide; ++i) values[block_index<T>(offset, i)] = narrow_value[i];
      }
    }
  });
}
