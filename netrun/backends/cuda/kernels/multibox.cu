// SSD's matching and mining; see MatchPriors and MinePriors. Each block has one image.

#define EACH_SHARED(i, first, stop) for (int i = (first) + threadIdx.x; i < (stop); i += BLOCK)

constexpr float LEAST_OVERLAP = 1e-6f, UNUSED = -1.f, NO_LIMIT = 3.402823466e38f;

// Like `combined`, but every thread gets the result, and it may be called again.
template <typename Item>
INLINE Item agreed(Item item) {
  __shared__ Item result;
  item = combined(item, 1);
  if (threadIdx.x == 0) result = item;
  __syncthreads();
  return result;
}

// Products are rounded before they are added, as on the CPU: many priors tie for a box, and rounding picks one.
INLINE float area(float width, float height) { return __fmul_rn(width, height); }

INLINE float overlap(const float* a, const float* b) {
  const float width = fminf(a[2], b[2]) - fmaxf(a[0], b[0]), height = fminf(a[3], b[3]) - fmaxf(a[1], b[1]);
  if (!(width > 0.f && height > 0.f)) return 0.f;
  const float shared = area(width, height);
  return shared / (area(a[2] - a[0], a[3] - a[1]) + area(b[2] - b[0], b[3] - b[1]) - shared);
}

// One of the four offsets in the code CENTER_SIZE.
INLINE float offset(const float* box, const float* prior, int which) {
  const int axis = which % 2;
  const float size = prior[axis + 2] - prior[axis];
  if (which >= 2) return logf((box[axis + 2] - box[axis]) / size);
  return (box[axis] + box[axis + 2] - prior[axis] - prior[axis + 2]) / 2.f / size;
}

// The rows between which the image's true boxes lie, and the first row of all whose label is no class.
struct Rows {
  int first, stop, wrong;

  INLINE Rows operator+(const Rows& other) const {
    return {min(first, other.first), max(stop, other.stop), min(wrong, other.wrong)};
  }
};

// A true box's claim to the free prior that it overlaps most. The sum of two is the stronger.
struct Claim {
  float overlap;
  int prior, row;

  INLINE Claim operator+(const Claim& other) const {
    if (overlap != other.overlap) return overlap > other.overlap ? *this : other;
    return (prior != other.prior ? prior < other.prior : row < other.row) ? *this : other;
  }
};

// A box looks for its prior only once its last claim is the strongest and has turned out to be taken.
BLOCK_KERNEL match_priors(unsigned threads, const float* offsets, const float* priors, const float* truths, int count,
                          int rows, unsigned classes, int background, float threshold, float background_overlap,
                          float steepest, int use_difficult, int* owners, float* claim_memory, float* errors,
                          float* fault, float* labels, float* slopes) {
  Claim* claims = (Claim*)claim_memory;
  const int start = blockIdx.x * count;
  const auto has_class = [&](int row) {
    const int label = index_of(truths[8 * row + 1], classes);
    return label >= 0 && label != background;
  };
  const auto is_own = [&](int row) {
    return truths[8 * row] == blockIdx.x && has_class(row) && (use_difficult || truths[8 * row + 7] == 0.f);
  };
  Rows own = {rows, 0, rows};
  EACH_SHARED(row, 0, rows) {
    if (truths[8 * row] >= 0.f && !has_class(row)) own.wrong = min(own.wrong, row);
    if (is_own(row)) own = own + Rows{row, row + 1, rows}, claims[row] = {NO_LIMIT, -1, row};
  }
  EACH_SHARED(prior, 0, count) owners[start + prior] = -1;
  own = agreed(own);
  if (fault && blockIdx.x == 0 && threadIdx.x == 0) {
    fault[0] = own.wrong < rows ? own.wrong + 1 : 0;
    fault[1] = own.wrong < rows ? truths[8 * own.wrong + 1] : 0.f;
  }

  while (true) {
    Claim best = {0.f, -1, -1};
    EACH_SHARED(row, own.first, own.stop) if (is_own(row)) best = best + claims[row];
    best = agreed(best);
    if (best.overlap <= LEAST_OVERLAP) break;
    const bool granted = best.prior >= 0 && owners[start + best.prior] < 0;
    Claim next = {0.f, -1, best.row};
    EACH_SHARED(prior, 0, granted ? 0 : count) {
      if (owners[start + prior] < 0) next = next + Claim{overlap(priors + 4 * prior, truths + 8 * best.row + 3), prior, best.row};
    }
    next = agreed(next);
    if (threadIdx.x == 0) claims[best.row] = next;
    if (threadIdx.x == 0 && granted) owners[start + best.prior] = best.row;
    __syncthreads();
  }

  EACH_SHARED(prior, 0, count) {
    const float* corners = priors + 4 * prior;
    const int at = start + prior;
    Claim best = {0.f, prior, -1};
    for (int row = own.first; row < own.stop; ++row) {
      if (is_own(row)) best = best + Claim{overlap(corners, truths + 8 * row + 3), prior, row};
    }
    const int row = owners[at] >= 0 ? owners[at] : best.overlap >= threshold && best.overlap > LEAST_OVERLAP ? best.row : -1;
    const bool is_background = own.first < own.stop && best.overlap < background_overlap;
    if (labels) labels[at] = row >= 0 ? rintf(truths[8 * row + 1]) : is_background ? background : UNUSED;
    float loss = 0.f;
    for (int which = 0; which < 4; ++which) {
      float error = 0.f;
      if (row >= 0) error = offsets[4 * at + which] - offset(truths + 8 * row + 3, corners, which) / corners[4 * count + which];
      const float slope = error > steepest ? steepest : error < -steepest ? -steepest : error;
      if (slopes) slopes[4 * at + which] = slope;
      loss += slope * (error - slope / 2.f);
    }
    errors[at] = loss;
  }
}

// A prior's key is its probability's bits, which are in the order of positive floats, and then its index. The highest
// key that is kept is found bit by bit.
BLOCK_KERNEL mine_priors(unsigned threads, const float* probabilities, const float* labels, int count, int index_bits,
                         unsigned classes, int background, float ratio, unsigned* bits, float* kept, float* objects) {
  const int start = blockIdx.x * count, stop = start + count;
  const auto key = [&](int at) { return (unsigned long long)bits[at] << index_bits | (at - start); };
  unsigned found = 0;
  EACH_SHARED(at, start, stop) {
    const bool is_background = labels[at] == background, is_object = !is_background && labels[at] != UNUSED;
    const float probability = fmaxf(probabilities[at * classes + background], 1.17549435e-38f);
    bits[at] = __float_as_uint(is_background ? probability : NO_LIMIT);
    if (objects) objects[at] = is_object;
    found += is_object;
  }
  const unsigned wanted = fminf(agreed(found) * ratio, count);
  unsigned long long limit = 0;
  for (int bit = 30 + index_bits; bit >= 0; --bit) {
    unsigned below = 0;
    EACH_SHARED(at, start, stop) below += key(at) < (limit | 1ull << bit);
    if (agreed(below) <= wanted) limit |= 1ull << bit;
  }
  EACH_SHARED(at, start, stop) kept[at] = labels[at] != background || key(at) < limit ? labels[at] : UNUSED;
}
