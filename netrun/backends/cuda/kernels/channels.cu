// Per-channel statistics and scaling, on rows x channels. A sum over rows is made in parts, which `fold` adds up.

// A thread takes every `parts`-th row of one pack. Each part gets two rows of `sums`: of dy, and of dy * (x - mean).
// Without dy, both factors are x - its first row.
KERNEL partial_sums(unsigned threads, const T* dy, const T* x, const float* mean, unsigned rows, unsigned packs,
                    float* sums) {
  EACH_THREAD(i);
  const unsigned pack = i % packs, part = i / packs;
  const Lanes centre = dy ? load_or(mean, pack, 0.f) : load(x, pack);
  Lanes total = splat(0.f), products = splat(0.f);
  _Pragma("unroll 4") for (unsigned at = i; at < rows * packs; at += threads) {
    Lanes deviation = load_or(x, at, 0.f);
    EACH_LANE(v) deviation[v] -= centre[v];
    const Lanes factor = dy ? load(dy, at) : deviation;
    EACH_LANE(v) {
      total[v] += factor[v];
      products[v] += factor[v] * deviation[v];
    }
  }
  store(sums, 2 * part * packs + pack, total);
  store(sums, (2 * part + 1) * packs + pack, products);
}

// Adds `parts` rows of x, `step` apart, into threads / `length` rows of that length. T is float, and V is 1.
KERNEL fold(unsigned threads, const T* x, unsigned parts, unsigned step, unsigned length, OUTPUT) {
  EACH_THREAD(i);
  float total = 0.f;
  _Pragma("unroll 8") for (unsigned part = i / length; part < parts; part += threads / length) {
    total += widen(x[part * step + i % length]);
  }
  FINISH(i, splat(total));
}

// In the rest but the last, a thread has one channel.
KERNEL moments(unsigned threads, const float* sums, const T* x, float rows, float* mean, float* variance) {
  EACH_THREAD(c);
  const float shift = sums[c] / rows, spread = sums[threads + c] / rows - shift * shift;
  mean[c] = widen(x[c]) + shift;
  variance[c] = spread < 0.f ? 0.f : spread;
}

INLINE float inverse_deviation(const float* variance, float eps, unsigned c) {
  return variance ? 1.f / sqrtf(variance[c] + eps) : 1.f;
}

KERNEL normalize_sums(unsigned threads, const float* sums, const float* variance, float eps, float* total,
                      float* weighted) {
  EACH_THREAD(c);
  total[c] = sums[c];
  weighted[c] = sums[threads + c] * inverse_deviation(variance, eps, c);
}

KERNEL stored_moments(unsigned threads, const float* means, const float* variances, const float* weight, float* mean,
                      float* variance) {
  EACH_THREAD(c);
  const float share = *weight != 0.f ? 1.f / *weight : 0.f;
  mean[c] = means[c] * share;
  variance[c] = variances[c] * share;
}

KERNEL update_moments(unsigned threads, float* means, float* variances, float* weight, const float* mean,
                      const float* variance, float decay, float correction) {
  EACH_THREAD(c);
  means[c] = means[c] * decay + mean[c];
  variances[c] = variances[c] * decay + variance[c] * correction;
  if (c == 0) *weight = *weight * decay + 1.f;
}

// The rows of `table` for `affine`: slope, shift and gain. For a gradient, `bias` is the sum of dy.
KERNEL coefficients(unsigned threads, const float* variance, const float* scale, const float* bias,
                    const float* weighted, float eps, float rows, float* table) {
  EACH_THREAD(c);
  const float inverse = inverse_deviation(variance, eps, c), gain = scale ? inverse * scale[c] : inverse;
  table[c] = weighted ? -inverse * weighted[c] / rows : gain;
  table[threads + c] = weighted ? -bias[c] / rows : bias ? bias[c] : 0.f;
  table[2 * threads + c] = gain;
}

// y = (x - mean) * slope + shift; a gradient is (y + dy) * gain.
KERNEL affine(unsigned threads, const T* dy, const T* x, const float* mean, const float* table, unsigned packs, OUTPUT) {
  EACH_THREAD(i);
  const unsigned pack = i % packs;
  const Lanes centre = load_or(mean, pack, 0.f), slope = load(table, pack), shift = load(table, packs + pack);
  Lanes lanes = load(x, i);
  EACH_LANE(v) lanes[v] = (lanes[v] - centre[v]) * slope[v] + shift[v];
  if (dy) {
    const Lanes gradient = load(dy, i), gain = load(table, 2 * packs + pack);
    EACH_LANE(v) lanes[v] = (lanes[v] + gradient[v]) * gain[v];
  }
  FINISH(i, lanes);
}
