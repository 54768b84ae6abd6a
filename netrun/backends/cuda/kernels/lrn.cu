// Local response normalisation across channels. VARIANT is how far a window reaches to each side.
// A thread holds its pack and enough of the neighbouring ones in registers. `alpha` is divided by the window's size.

constexpr int REACH = VARIANT;

// A pixel's values from MARGIN packs before a given one to MARGIN after it, with zeros past the ends.
template <int MARGIN>
struct Stretch {
  float values[(2 * MARGIN + 1) * V];

  INLINE Stretch(const T* array, unsigned at, int pack, int packs) {
    UNROLLED for (int shift = -MARGIN; shift <= MARGIN; ++shift) {
      const Lanes lanes = pack + shift >= 0 && pack + shift < packs ? load(array, at + shift) : splat(0.f);
      EACH_LANE(v) values[(MARGIN + shift) * V + v] = lanes[v];
    }
  }

  INLINE float operator[](int lane) const { return values[MARGIN * V + lane]; }

  INLINE float base(int lane, float alpha, float k) const {
    float squares = 0.f;
    UNROLLED for (int c = lane - REACH; c <= lane + REACH; ++c) squares += (*this)[c] * (*this)[c];
    return k + alpha * squares;
  }
};

// These use only rsqrtf, which is one instruction, where a division or sqrtf is ten: the kernels would be bound by those.
INLINE float inverse(float base) { return rsqrtf(base) * rsqrtf(base); }

INLINE float inverse_power(float base, float beta) {
  return beta == 0.75f ? inverse(base) * rsqrtf(rsqrtf(base)) : powf(base, -beta);
}

KERNEL lrn(unsigned threads, const T* x, float alpha, float beta, float k, unsigned packs, OUTPUT) {
  EACH_THREAD(i);
  const Stretch<(REACH + V - 1) / V> xs(x, i, i % packs, packs);
  Lanes result;
  EACH_LANE(v) result[v] = xs[v] * inverse_power(xs.base(v, alpha, k), beta);
  FINISH(i, result);
}

KERNEL lrn_gradient(unsigned threads, const T* dy, const T* x, float alpha, float beta, float k, unsigned packs, OUTPUT) {
  EACH_THREAD(i);
  const Stretch<(2 * REACH + V - 1) / V> xs(x, i, i % packs, packs);
  const Stretch<(REACH + V - 1) / V> dys(dy, i, i % packs, packs);
  Lanes result = splat(0.f);
  UNROLLED for (int c = -REACH; c < V + REACH; ++c) {
    const float base = xs.base(c, alpha, k), direct = dys[c] * inverse_power(base, beta);
    const float shared = 2.f * alpha * beta * direct * xs[c] * inverse(base);
    EACH_LANE(v) {
      if (v == c) result[v] += direct;
      if (v >= c - REACH && v <= c + REACH) result[v] -= shared * xs[v];
    }
  }
  FINISH(i, result);
}
