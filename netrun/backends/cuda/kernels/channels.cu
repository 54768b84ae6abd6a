// Per-channel statistics and scaling, on rows x channels. One kernel leaves a reduction's parts in `partial`, a row of
// floats for each part and quantity, and a second combines those. In the second V is 1, and a part is a row.
// VARIANT is 1 in the gradients of a RectifiedNorm, where dy counts only if the forward result was positive.

// The count, mean and sum of squared deviations of some rows. They combine by Chan's formula, which for one more row
// is Welford's. Unlike sums of squares, that is accurate however far the mean is from zero, or any value from the rest.
struct Moments {
  float count;
  Lanes mean, squares;

  INLINE Moments operator+(const Moments& other) const {
    Moments both = {count + other.count};
    const float share = other.count / fmaxf(both.count, 1.f), weight = count * share;
    EACH_LANE(v) {
      const float apart = other.mean[v] - mean[v];
      both.mean[v] = mean[v] + apart * share;
      both.squares[v] = squares[v] + other.squares[v] + apart * weight * apart;
    }
    return both;
  }
};

BLOCK_KERNEL partial_moments(unsigned threads, const T* x, TILED, float* partial) {
  const Share share(rows, packs, tile, parts);
  Moments own = {};
  // Unrolled by hand, as the division in a step would keep the next row's load waiting.
  for (unsigned n = 0; n < share.count; n += 4) {
    Pack<T> seen[4];
    UNROLLED for (unsigned k = 0; k < 4; ++k) {
      seen[k] = fetch(x, (share.first + min(n + k, share.count - 1) * share.step) * packs + share.pack);
    }
    UNROLLED for (unsigned k = 0; k < 4; ++k) {
      if (n + k < share.count) own = own + Moments{1.f, widen(seen[k])};
    }
  }
  own = combined(own, tile);
  if (!share.leads) return;
  store(partial, 3 * share.part * packs + share.pack, splat(own.count));
  store(partial, (3 * share.part + 1) * packs + share.pack, own.mean);
  store(partial, (3 * share.part + 2) * packs + share.pack, own.squares);
}

BLOCK_KERNEL moments(unsigned threads, const float* partial, TILED, float* mean, float* variance, STORED) {
  const Share share(rows, packs, tile, parts);
  const unsigned c = share.pack;
  Moments own = {};
  EACH_ROW(row, share) {
    const float* part = partial + 3 * row * packs + c;
    own = own + Moments{part[0], splat(part[packs]), splat(part[2 * packs])};
  }
  own = combined(own, tile);
  if (!share.leads) return;
  mean[c] = own.mean[0];
  if (variance) variance[c] = own.squares[0] / own.count;
  if (means) add_to_stored(means, variances, weight, decay, correction, c, own.mean[0], own.squares[0] / own.count);
}

KERNEL update_moments(unsigned threads, const float* mean, const float* variance, STORED) {
  EACH_THREAD(c);
  add_to_stored(means, variances, weight, decay, correction, c, mean[c], variance[c]);
}

KERNEL stored_moments(unsigned threads, const float* means, const float* variances, const float* weight, float* mean,
                      float* variance) {
  EACH_THREAD(c);
  const float share = *weight != 0.f ? 1.f / *weight : 0.f;
  mean[c] = means[c] * share;
  variance[c] = variances[c] * share;
}

// A ChannelAffine's settings, as parameters. Any of the arrays may be absent.
#define NORM const float *mean, const float *variance, const float *scale, const float *bias, float eps

// Those of one pack: y = (x - centre) * gain + shift.
struct Norm {
  Lanes centre, inverse, gain, shift;

  INLINE Norm(NORM, unsigned pack) {
    centre = load_or(mean, pack, 0.f), inverse = load_or(variance, pack, 1.f);
    gain = load_or(scale, pack, 1.f), shift = load_or(bias, pack, 0.f);
    EACH_LANE(v) {
      if (variance) inverse[v] = rsqrtf(inverse[v] + eps);
      gain[v] *= inverse[v];
    }
  }

  INLINE float of(float x, int v) const { return fmaf(x - centre[v], gain[v], shift[v]); }
  INLINE float gated(float dy, float x, int v) const { return !VARIANT || of(x, v) > 0.f ? dy : 0.f; }
};

struct Sums {
  Lanes total, products;

  INLINE Sums operator+(Sums other) const {
    EACH_LANE(v) other.total[v] += total[v], other.products[v] += products[v];
    return other;
  }
};

// The sums of dy and of dy times the normalised x. A part's two rows have `columns` packs: all the matrices' channels.
// Given y, dy first goes there through the epilogue, from rows with a gap of `dy_gap`. That saves a pass over it.
BLOCK_KERNEL partial_sums(unsigned threads, const T* dy, unsigned dy_gap, const T* x, NORM, TILED, unsigned columns,
                          float* partial, OUTPUT) {
  const Share share(rows, packs, tile, parts);
  const Norm norm(mean, variance, scale, bias, eps, min(share.pack, packs - 1));
  Sums own = {};
  const auto add = [&](const Lanes& gradient, const Lanes& value) {
    EACH_LANE(v) {
      const float counted = norm.gated(gradient[v], value[v], v);
      own.total[v] += counted;
      own.products[v] += counted * (value[v] - norm.centre[v]);
    }
  };
  if (y) {
    EACH_ROW(row, share) {
      const unsigned at = row * packs + share.pack;
      const Pack<T> value = fetch(x, at);
      const Lanes gradient = FINISH(at, load(dy, at + row * dy_gap));
      add(gradient, widen(value));
    }
  } else if (x) {
    EACH_ROW(row, share) add(load(dy, row * packs + share.pack), load(x, row * packs + share.pack));
  } else {
    EACH_ROW(row, share) add(load(dy, row * packs + share.pack), splat(0.f));
  }
  own = combined(own, tile);
  if (!share.leads) return;
  EACH_LANE(v) own.products[v] *= norm.inverse[v];
  const unsigned column = share.matrix * packs + share.pack;
  store(partial, 2 * share.part * columns + column, own.total);
  store(partial, (2 * share.part + 1) * columns + column, own.products);
}

// y gets the sums of dy or, `of_products`, the others; either times `factor`. `weighted`, if given, gets the others.
BLOCK_KERNEL sums(unsigned threads, const float* partial, TILED, int of_products, float factor, float* weighted, OUTPUT) {
  const Share share(rows, packs, tile, parts);
  const unsigned c = share.pack;
  Sums own = {};
  EACH_ROW(row, share) own = own + Sums{splat(partial[2 * row * packs + c]), splat(partial[(2 * row + 1) * packs + c])};
  own = combined(own, tile);
  if (!share.leads) return;
  if (weighted) weighted[c] = own.products[0];
  FINISH(c, splat(factor * (of_products ? own.products[0] : own.total[0])));
}

// In these two a thread has the same pack of four rows, so it works out the settings once for them all.
#define EACH_QUARTER(k, at) UNROLLED for (unsigned k = 0, at = i; k < 4; ++k, at += threads) if (at < size)

KERNEL affine(unsigned threads, const T* x, NORM, unsigned packs, unsigned size, OUTPUT) {
  EACH_THREAD(i);
  Pack<T> values[4];
  EACH_QUARTER(k, at) values[k] = fetch(x, at);
  const Norm norm(mean, variance, scale, bias, eps, i % packs);
  EACH_QUARTER(k, at) {
    Lanes lanes = widen(values[k]);
    EACH_LANE(v) lanes[v] = norm.of(lanes[v], v);
    FINISH(at, lanes);
  }
}

KERNEL affine_gradient(unsigned threads, const T* dy, const T* x, NORM, const float* total, const float* weighted,
                       unsigned packs, unsigned size, OUTPUT) {
  EACH_THREAD(i);
  Pack<T> gradients[4], values[4];
  EACH_QUARTER(k, at) gradients[k] = fetch(dy, at), values[k] = fetch(x, at);
  const Norm norm(mean, variance, scale, bias, eps, i % packs);
  const float share = 1.f / (size / packs);
  Lanes offset = load(total, i % packs), slope = load(weighted, i % packs);
  EACH_LANE(v) offset[v] *= share, slope[v] *= share * norm.inverse[v];
  EACH_QUARTER(k, at) {
    const Lanes value = widen(values[k]);
    Lanes lanes = widen(gradients[k]);
    EACH_LANE(v) {
      lanes[v] = (norm.gated(lanes[v], value[v], v) - offset[v] - (value[v] - norm.centre[v]) * slope[v]) * norm.gain[v];
    }
    FINISH(at, lanes);
  }
}
