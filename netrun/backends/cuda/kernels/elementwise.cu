// In the order of `Formula` in backends/formulas.py.
enum { FILL, SUM, PRODUCT, RELU, RELU_GRADIENT, SIGMOID, SIGMOID_GRADIENT, TANH, TANH_GRADIENT };

INLINE float evaluate(int formula, float x, float z, float first, float second) {
  switch (formula) {
    case SUM: return x * first + z * second;
    case PRODUCT: return x * z;
    case RELU: return x < 0.f ? (first != 0.f ? x * first : 0.f) : x;
    case RELU_GRADIENT: return z > 0.f ? x : (first != 0.f ? x * first : 0.f);
    case SIGMOID: return 1.f / (1.f + expf(-x));
    case SIGMOID_GRADIENT: return x * z * (1.f - z);
    case TANH: return tanhf(x);
    case TANH_GRADIENT: return x * (1.f - z * z);
    default: return first;
  }
}

KERNEL map(unsigned threads, const T* x, const T* z, float first, float second, OUTPUT) {
  EACH_THREAD(i);
  Lanes lanes = load_or(x, i, 0.f);
  const Lanes others = load_or(z, i, 0.f);
  EACH_LANE(v) lanes[v] = evaluate(VARIANT, lanes[v], others[v], first, second);
  FINISH(i, lanes);
}

// What is left to do after cuDNN. x may be y.
KERNEL add_bias(unsigned threads, const T* x, const float* bias, unsigned packs, OUTPUT) {
  EACH_THREAD(i);
  Lanes lanes = load(x, i);
  const Lanes shift = load_or(bias, i % packs, 0.f);
  EACH_LANE(v) lanes[v] += shift[v];
  FINISH(i, lanes);
}

// As randomness.draw.
INLINE unsigned draw(unsigned key, unsigned counter) {
  unsigned bits = key + counter * 0x9E3779B9u;
  bits = (bits ^ bits >> 16) * 0x7FEB352Du;
  bits = (bits ^ bits >> 15) * 0x846CA68Bu;
  return bits ^ bits >> 16;
}

KERNEL dropout(unsigned threads, const T* x, const unsigned* keys, unsigned threshold, float scale, unsigned packs,
               unsigned pixels, OUTPUT) {
  EACH_THREAD(i);
  const unsigned row = i / packs, channel = i % packs * V, key = keys[row / pixels];
  Lanes lanes = load(x, i);
  EACH_LANE(v) lanes[v] = draw(key, (channel + v) * pixels + row % pixels) >= threshold ? lanes[v] * scale : 0.f;
  FINISH(i, lanes);
}
