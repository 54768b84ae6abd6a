// The filters of a 1 x 1 convolution with a BatchNorm folded in; see plan/ops/covariance.py. A block has one filter, and
// V is 1, except in `centre`.

#define EACH_WEIGHT(at, k) \
  for (unsigned k = threadIdx.x, at = blockIdx.x * inputs + k; k < inputs; k += BLOCK, at += BLOCK)

struct Dots {
  float first, second, third;

  INLINE Dots operator+(const Dots& other) const {
    return {first + other.first, second + other.second, third + other.third};
  }
};

// The sum of the block's, for all of its threads.
INLINE Dots for_all(Dots own) {
  __shared__ Dots all;
  own = combined(own, 1);
  if (threadIdx.x == 0) all = own;
  __syncthreads();
  return all;
}

KERNEL centre(unsigned threads, const T* x, const float* mean, unsigned packs, T* y) {
  EACH_THREAD(i);
  Lanes lanes = load(x, i);
  const Lanes means = load(mean, i % packs);
  EACH_LANE(v) lanes[v] -= means[v];
  store(y, i, lanes);
}

BLOCK_KERNEL fold_filters(unsigned threads, const T* weights, const T* spread, const float* input_mean,
                          const float* input_variance, const float* bias, const float* scale, unsigned inputs,
                          float pixels, float eps, float least, T* filters, T* transposed, float* mean,
                          float* variance, STORED) {
  const unsigned c = blockIdx.x;
  Dots dots = {};
  EACH_WEIGHT(at, k) {
    const float w = widen(weights[at]);
    dots = dots + Dots{w * input_mean[k], w * widen(spread[at]), w * w * input_variance[k]};
  }
  dots = for_all(dots);
  const float own_mean = dots.first + (bias ? bias[c] : 0.f), lowest = least * dots.third;
  const float own_variance = dots.second / pixels < lowest ? lowest : dots.second / pixels;
  const float gain = (scale ? scale[c] : 1.f) * rsqrtf(own_variance + eps);
  EACH_WEIGHT(at, k) {
    narrow(widen(weights[at]) * gain, filters[at]);
    if (transposed) transposed[k * (threads / BLOCK) + c] = filters[at];
  }
  if (threadIdx.x) return;
  if (mean) mean[c] = own_mean;
  if (variance) variance[c] = own_variance;
  if (means) add_to_stored(means, variances, weight, decay, correction, c, own_mean, own_variance);
}

BLOCK_KERNEL fold_filters_gradient(unsigned threads, const T* products, const T* weights, const T* spread,
                                   const float* variance, const float* scale, const float* total, unsigned inputs,
                                   float pixels, float eps, T* gradient, float* weighted, T* slopes, T* offset) {
  const unsigned c = blockIdx.x;
  Dots dots = {};
  EACH_WEIGHT(at, k) dots.first += widen(weights[at]) * widen(products[at]);
  const float inverse = rsqrtf(variance[c] + eps), gain = (scale ? scale[c] : 1.f) * inverse;
  const float own_weighted = for_all(dots).first * inverse, share = own_weighted * inverse / pixels;
  EACH_WEIGHT(at, k) {
    narrow(gain * (widen(products[at]) - share * widen(spread[at])), gradient[at]);
    if (slopes) narrow(-gain * share * widen(weights[at]), slopes[at]);
  }
  if (threadIdx.x) return;
  if (weighted) weighted[c] = own_weighted;
  if (offset) narrow(-total[c] / pixels, offset[c]);
}
