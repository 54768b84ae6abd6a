// Softmax and its loss, in float, on rows of `classes` scores. A team of threads shares each row: a first kernel
// leaves each member's two partial results, and a second combines them and writes the member's share of the row.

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

INLINE bool counts(float label, float ignore_label, unsigned classes) {
  return label != ignore_label && label >= 0.f && label < classes && label == floorf(label);
}

// A thread takes every `threads`-th row, and leaves their loss, how many count, and the first with a bad label.
KERNEL loss_parts(unsigned threads, const float* probabilities, const float* labels, float ignore_label,
                  unsigned classes, unsigned rows, float* losses, unsigned* tallies) {
  EACH_THREAD(i);
  const float smallest = 1.17549435e-38f;
  float loss = 0.f;
  unsigned counted = 0, wrong = rows;
  for (unsigned row = i; row < rows; row += threads) {
    if (counts(labels[row], ignore_label, classes)) {
      const float likelihood = probabilities[row * classes + (unsigned)labels[row]];
      loss -= logf(likelihood < smallest ? smallest : likelihood);
      ++counted;
    } else if (labels[row] != ignore_label && wrong == rows) {
      wrong = row;
    }
  }
  losses[i] = loss;
  tallies[2 * i] = counted;
  tallies[2 * i + 1] = wrong;
}

// One thread. A negative `fixed_divisor` means the number of labels that count.
KERNEL loss_total(unsigned threads, const float* losses, const unsigned* tallies, unsigned parts, const float* labels,
                  unsigned rows, int fixed_divisor, float* loss, float* fault, float* divisor) {
  EACH_THREAD(i);
  float total = 0.f;
  unsigned counted = 0, wrong = rows;
  _Pragma("unroll 8") for (unsigned part = 0; part < parts; ++part) {
    total += losses[part];
    counted += tallies[2 * part];
    wrong = min(wrong, tallies[2 * part + 1]);
  }
  const float used = fmaxf(fixed_divisor < 0 ? counted : fixed_divisor, 1.f);
  *loss = total / used;
  if (divisor) *divisor = used;
  fault[0] = wrong < rows ? wrong + 1 : 0;
  fault[1] = wrong < rows ? labels[wrong] : 0.f;
}

KERNEL loss_gradient(unsigned threads, const float* dy, const float* probabilities, const float* labels,
                     const float* divisor, float ignore_label, unsigned classes, float* y) {
  EACH_THREAD(i);
  const float label = labels[i / classes];
  y[i] = counts(label, ignore_label, classes) ? (probabilities[i] - (i % classes == (unsigned)label)) * (*dy / *divisor) : 0.f;
}
