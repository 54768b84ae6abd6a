// In the order of `Formula` in backends/formulas.py.
enum {
  FILL, SUM, PRODUCT, RELU, RELU_GRADIENT, SIGMOID, SIGMOID_GRADIENT, TANH, TANH_GRADIENT, THRESHOLD,
  ABS, ABS_GRADIENT, CLIP, CLIP_GRADIENT, SOFTPLUS, SOFTPLUS_GRADIENT, ELU, ELU_GRADIENT, SWISH, SWISH_GRADIENT,
  EXP, EXP_GRADIENT, LOG, LOG_GRADIENT, POWER, POWER_GRADIENT
};

// For a gradient, x is dy.
INLINE float evaluate(int formula, float x, float z, float a, float b, float c) {
  switch (formula) {
    case SUM: return x * a + z * b;
    case PRODUCT: return x * z;
    case RELU: return x < 0.f ? (a != 0.f ? x * a : 0.f) : x;
    case RELU_GRADIENT: return z > 0.f ? x : (a != 0.f ? x * a : 0.f);
    case SIGMOID: return sigmoid(x);
    case SIGMOID_GRADIENT: return x * z * (1.f - z);
    case TANH: return tanhf(x);
    case TANH_GRADIENT: return x * (1.f - z * z);
    case THRESHOLD: return x > a;
    case ABS: return fabsf(x);
    case ABS_GRADIENT: return x * ((z > 0.f) - (z < 0.f));
    case CLIP: return x < a ? a : x > b ? b : x;
    case CLIP_GRADIENT: return z >= a && z <= b ? x : 0.f;
    case SOFTPLUS: return (x < 0.f ? 0.f : x) + log1pf(expf(-fabsf(x)));
    case SOFTPLUS_GRADIENT: return x * sigmoid(z);
    case ELU: return x > 0.f ? x : a * expm1f(x);
    case ELU_GRADIENT: return z > 0.f ? x : x * a * expf(z);
    case SWISH: return x * sigmoid(a * x);
    case SWISH_GRADIENT: return x * sigmoid(a * z) * (1.f + a * z * (1.f - sigmoid(a * z)));
    case EXP: return expf(a * x + b);
    case EXP_GRADIENT: return x * a * expf(a * z + b);
    case LOG: return c * logf(a * x + b);
    case LOG_GRADIENT: return x * c * a / (a * z + b);
    case POWER: return c == 1.f ? a * x + b : powf(a * x + b, c);
    case POWER_GRADIENT: return c * a == 0.f ? 0.f : x * c * a * (c == 1.f ? 1.f : powf(a * z + b, c - 1.f));
    default: return a;
  }
}

KERNEL map(unsigned threads, const T* x, const T* z, float a, float b, float c, OUTPUT) {
  EACH_THREAD(i);
  Lanes lanes = load_or(x, i, 0.f);
  const Lanes others = load_or(z, i, 0.f);
  EACH_LANE(v) lanes[v] = evaluate(VARIANT, lanes[v], others[v], a, b, c);
  FINISH(i, lanes);
}

// y[i, j, k] = x[i, j, k] * scale[j] + bias[j]. Each of those values may be a row of `packs` packs, as where
// channels-last data has a scale for each channel of each image. `inner` counts packs too.
KERNEL broadcast(unsigned threads, const T* x, const float* scale, const float* bias, unsigned middle, unsigned inner,
                 unsigned packs, OUTPUT) {
  EACH_THREAD(i);
  const unsigned j = i / inner % middle * packs + i % packs;
  const Lanes factor = load_or(scale, j, 1.f), shift = load_or(bias, j, 0.f);
  Lanes lanes = load_or(x, i, 1.f);
  EACH_LANE(v) lanes[v] = lanes[v] * factor[v] + shift[v];
  FINISH(i, lanes);
}

KERNEL prelu(unsigned threads, const T* x, const T* sign, const float* slopes, unsigned packs, OUTPUT) {
  EACH_THREAD(i);
  Lanes lanes = load(x, i);
  const Lanes signs = load(sign, i), slope = load(slopes, i % packs);
  EACH_LANE(v) lanes[v] = signs[v] > 0.f ? lanes[v] : lanes[v] * slope[v];
  FINISH(i, lanes);
}

KERNEL dropout(unsigned threads, const T* x, const unsigned* keys, unsigned threshold, float scale, unsigned packs,
               unsigned pixels, OUTPUT) {
  EACH_THREAD(i);
  const unsigned row = i / packs, channel = i % packs * V, key = keys[row / pixels];
  Lanes lanes = load(x, i);
  EACH_LANE(v) lanes[v] = draw(key, (channel + v) * pixels + row % pixels) >= threshold ? lanes[v] * scale : 0.f;
  FINISH(i, lanes);
}
