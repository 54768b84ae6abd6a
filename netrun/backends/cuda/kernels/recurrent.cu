// One step of an LSTM, in float; see plan/ops/recurrent.py. A thread has one unit of one stream.

// The outputs are h and c or, given dh and dc, the gradients of the gates and of the previous c.
KERNEL lstm_step(unsigned threads, const float* previous, const float* gates, const float* cont, const float* dh,
                 const float* dc, unsigned units, float* first, float* second) {
  EACH_THREAD(at);
  const unsigned gate = at / units * 4 * units + at % units;
  const float i = sigmoid(gates[gate]), f = sigmoid(gates[gate + units]), o = sigmoid(gates[gate + 2 * units]);
  const float g = tanhf(gates[gate + 3 * units]), kept = f * cont[at / units];
  float result = kept * previous[at] + i * g;
  const float squashed = tanhf(result);
  if (dh) {
    const float total = dc[at] + dh[at] * o * (1.f - squashed * squashed);
    first[gate] = total * g * i * (1.f - i);
    first[gate + units] = total * previous[at] * kept * (1.f - f);
    first[gate + 2 * units] = dh[at] * squashed * o * (1.f - o);
    first[gate + 3 * units] = total * i * (1.f - g * g);
    result = total * kept;
  } else {
    first[at] = o * squashed;
  }
  if (second) second[at] = result;
}
