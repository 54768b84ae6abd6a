// The solver's update; see plan/ops/update.py.

enum { SGD, NESTEROV, ADAGRAD, RMSPROP, ADADELTA, ADAM, ADAMW };
static_assert(VARIANT <= ADAMW, "unknown update rule");

// The update by the rule VARIANT, which also moves the histories on.
INLINE float apply_rule(float g, float step, float& first, float& second, float m, float m2, float delta) {
  const float past = first;
  if (VARIANT == SGD || VARIANT == NESTEROV) {
    first = m * past + step * g;
    return VARIANT == SGD ? first : (1.f + m) * first - m * past;
  } else if (VARIANT == ADAM || VARIANT == ADAMW) {
    first = m * past + (1.f - m) * g;
    second = m2 * second + (1.f - m2) * g * g;
    return step * first / (sqrtf(second) + delta);
  } else if (VARIANT == ADADELTA) {
    first = m * past + (1.f - m) * g * g;
    const float move = g * sqrtf((second + delta) / (first + delta));
    second = m * second + (1.f - m) * move * move;
    return step * move;
  } else {
    first = VARIANT == ADAGRAD ? past + g * g : m * past + (1.f - m) * g * g;
    return step * g / (sqrtf(first) + delta);
  }
}

KERNEL update(unsigned threads, const float* rates, const float* loss, const float* squares, const float* multipliers,
              float* weights, float* gradient, float* history, float* second_history, float* average, T* copy,
              unsigned block_packs, float factor, float clip, int l1, float momentum, float momentum2, float delta,
              int leave_update, float share) {
  EACH_THREAD(i);
  const float lr_mult = multipliers[2 * (i / block_packs)], decay = multipliers[2 * (i / block_packs) + 1];
  if (lr_mult == 0.f || *loss - *loss != 0.f) return;  // the second test is true of NaN and the infinities
  if (squares && sqrtf(*squares) > clip) factor *= clip / sqrtf(*squares);
  Lanes values = load(weights, i), change = load(gradient, i);
  Lanes first = load(history, i), second = load_or(second_history, i, 0.f);
  EACH_LANE(v) {
    const float decayed = l1 ? (values[v] > 0.f) - (values[v] < 0.f) : values[v];
    const float g = VARIANT == ADAMW ? change[v] * factor : change[v] * factor + decay * decayed;
    change[v] = apply_rule(g, rates[0] * lr_mult, first[v], second[v], momentum, momentum2, delta * rates[2]);
    if (VARIANT == ADAMW) change[v] += rates[1] * lr_mult * decay * decayed;
    values[v] -= change[v];
  }
  store(weights, i, values);
  if (copy) store(copy, i, values);
  store(history, i, first);
  if (second_history) store(second_history, i, second);
  if (leave_update) store(gradient, i, change);
  if (average) {
    Lanes mean = load(average, i);
    EACH_LANE(v) mean[v] += (values[v] - mean[v]) * share;
    store(average, i, mean);
  }
}
