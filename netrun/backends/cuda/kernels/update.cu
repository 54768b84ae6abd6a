// The solver's kernels; see plan/ops/update.py.

KERNEL squares(unsigned threads, const float* x, unsigned packs, float* parts) {
  EACH_THREAD(i);
  float total = 0.f;
  for (unsigned at = i; at < packs; at += threads) {
    const Lanes lanes = load(x, at);
    EACH_LANE(v) total += lanes[v] * lanes[v];
  }
  parts[i] = total;
}

KERNEL momentum_update(unsigned threads, const float* rate, const float* loss, const float* squares,
                       const float* multipliers, float* weights, float* gradient, float* history, unsigned block_packs,
                       float factor, float clip, int l1, float momentum, int leave_update) {
  EACH_THREAD(i);
  const float lr_mult = multipliers[2 * (i / block_packs)], decay = multipliers[2 * (i / block_packs) + 1];
  if (lr_mult == 0.f || *loss - *loss != 0.f) return;
  if (squares && sqrtf(*squares) > clip) factor *= clip / sqrtf(*squares);
  Lanes values = load(weights, i), update = load(history, i);
  const Lanes slope = load(gradient, i);
  EACH_LANE(v) {
    const float decayed = l1 ? (values[v] > 0.f) - (values[v] < 0.f) : values[v];
    update[v] = momentum * update[v] + *rate * lr_mult * (slope[v] * factor + decay * decayed);
    values[v] -= update[v];
  }
  store(history, i, update);
  store(weights, i, values);
  if (leave_update) store(gradient, i, update);
}
