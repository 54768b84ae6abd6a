// Softmax, its loss and Accuracy, in float, on rows of `classes` scores.

// A team of threads shares each row of a softmax: a first kernel leaves each member's two partial results, and a second
// combines them and writes the member's share of the row.
#define EACH_CLASS(c) for (unsigned c = i / team * classes + i % team; c < (i / team + 1) * classes; c += team)
#define EACH_MEMBER(m) for (unsigned m = i - i % team; m < i - i % team + team; ++m)

// With dy, x holds the probabilities.
KERNEL softmax_parts(unsigned threads, const float* dy, const float* x, unsigned classes, unsigned team, float* parts) {
  EACH_THREAD(i);
  float top = -3.402823466e38f, total = 0.f;
  if (!dy) EACH_CLASS(c) top = fmaxf(top, x[c]);
  EACH_CLASS(c) total += dy ? dy[c] * x[c] : expf(x[c] - top);
  parts[2 * i] = top;
  parts[2 * i + 1] = total;
}

KERNEL softmax(unsigned threads, const float* dy, const float* x, unsigned classes, unsigned team, const float* parts,
               float* y) {
  EACH_THREAD(i);
  float top = parts[2 * i], total = 0.f;
  EACH_MEMBER(m) top = fmaxf(top, parts[2 * m]);
  EACH_MEMBER(m) total += parts[2 * m + 1] * expf(parts[2 * m] - top);
  EACH_CLASS(c) y[c] = dy ? x[c] * (dy[c] - total) : expf(x[c] - top) / total;
}

// The classes' weights, if any, and the targets for a label's class and for each other, as parameters; see Targeted.
#define TARGETS const float *weights, float own_target, float other_target

KERNEL loss_gradient(unsigned threads, const float* dy, const float* probabilities, const float* labels,
                     const float* divisor, float ignore_label, unsigned classes, TARGETS, float* y) {
  EACH_THREAD(i);
  const int label = class_of(labels[i / classes], ignore_label, classes);
  const float slope = probabilities[i] - (i % classes == label ? own_target : other_target);
  y[i] = label >= 0 ? slope * (*dy / *divisor) * (weights ? weights[label] : 1.f) : 0.f;
}

INLINE float floored_log(float probability) {
  const float smallest = 1.17549435e-38f;
  return logf(probability < smallest ? smallest : probability);
}

// Each row's loss, where weights or smoothing change it. A block has `tile` rows.
BLOCK_KERNEL losses(unsigned threads, const float* probabilities, const float* labels, float ignore_label,
                    unsigned classes, unsigned rows, unsigned tile, TARGETS, float* terms) {
  const unsigned row = blockIdx.x * tile + threadIdx.x % tile;
  const int label = row < rows ? class_of(labels[row], ignore_label, classes) : IGNORED;
  float term = 0.f;
  for (unsigned c = threadIdx.x / tile; label >= 0 && c < classes; c += BLOCK / tile) {
    const float target = c == label ? own_target : other_target;
    if (target) term -= target * floored_log(probabilities[row * classes + c]);
  }
  term = combined(term, tile);
  if (threadIdx.x < tile && label >= 0) terms[row] = term * (weights ? weights[label] : 1.f);
}

// Whether each row's label ranks among its `top_k` scores. A block has `tile` rows.
BLOCK_KERNEL hits(unsigned threads, const float* scores, const float* labels, float ignore_label, unsigned classes,
                  unsigned rows, unsigned tile, unsigned top_k, float* hit) {
  const unsigned row = blockIdx.x * tile + threadIdx.x % tile;
  const int label = row < rows ? class_of(labels[row], ignore_label, classes) : IGNORED;
  const float own = label >= 0 ? scores[row * classes + label] : 0.f;
  unsigned ahead = 0;
  for (unsigned c = threadIdx.x / tile; label >= 0 && c < classes; c += BLOCK / tile) {
    const float score = scores[row * classes + c];
    ahead += score > own || (score == own && c > label);
  }
  ahead = combined(ahead, tile);
  if (threadIdx.x < tile && row < rows) hit[row] = ahead < top_k && own == own;
}

// Of some rows: the sum of their terms, how many count, and the first whose label is no class.
struct Tally {
  float total;
  unsigned counted, wrong;

  INLINE Tally operator+(const Tally& other) const {
    return {total + other.total, counted + other.counted, min(wrong, other.wrong)};
  }
};

constexpr unsigned NO_ROW = ~0u;

// Where a Tally ends up, as parameters; see Labelled and LogLoss. A negative `fixed_divisor` means the rows that count.
#define VERDICT float fixed_divisor, float *mean, float *fault, float *divisor

INLINE void conclude(const Tally& tally, const float* labels, VERDICT) {
  const float used = fmaxf(fixed_divisor < 0 ? tally.counted : fixed_divisor, 1.f);
  if (mean) *mean = tally.total / used;
  if (divisor) *divisor = used;
  if (!fault) return;
  fault[0] = tally.wrong != NO_ROW ? tally.wrong + 1 : 0;
  fault[1] = tally.wrong != NO_ROW ? labels[tally.wrong] : 0.f;
}

// A row's term is the loss of its label's probability, or its entry in `terms`, or nothing. Each block leaves a Tally
// in `partial`; without that, there is one block, and it concludes.
BLOCK_KERNEL tally(unsigned threads, const float* probabilities, const float* terms, const float* labels,
                   float ignore_label, unsigned classes, unsigned rows, unsigned* partial, VERDICT) {
  Tally own = {0.f, 0, NO_ROW};
  for (unsigned row = blockIdx.x * BLOCK + threadIdx.x; row < rows; row += threads) {
    const int label = class_of(labels[row], ignore_label, classes);
    if (label == WRONG) own.wrong = min(own.wrong, row);
    if (label < 0) continue;
    own.total += terms ? terms[row] : probabilities ? -floored_log(probabilities[row * classes + label]) : 0.f;
    ++own.counted;
  }
  own = combined(own, 1);
  if (threadIdx.x == 0 && partial) ((Tally*)partial)[blockIdx.x] = own;
  if (threadIdx.x == 0 && !partial) conclude(own, labels, fixed_divisor, mean, fault, divisor);
}

// One block, for at most BLOCK parts.
BLOCK_KERNEL tally_parts(unsigned threads, const unsigned* partial, unsigned parts, const float* labels, VERDICT) {
  const Tally all = combined(threadIdx.x < parts ? ((const Tally*)partial)[threadIdx.x] : Tally{0.f, 0, NO_ROW}, 1);
  if (threadIdx.x == 0) conclude(all, labels, fixed_divisor, mean, fault, divisor);
}

// The mean of the terms of each class's rows. A block has one class.
BLOCK_KERNEL class_means(unsigned threads, const float* terms, const float* labels, float ignore_label,
                         unsigned classes, unsigned rows, float* means) {
  Tally own = {};
  for (unsigned row = threadIdx.x; row < rows; row += BLOCK) {
    if (class_of(labels[row], ignore_label, classes) == blockIdx.x) own = own + Tally{terms[row], 1};
  }
  own = combined(own, 1);
  if (threadIdx.x == 0) means[blockIdx.x] = own.total / max(own.counted, 1u);
}
