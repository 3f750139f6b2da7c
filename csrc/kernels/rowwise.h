// The kernels that work on one row at a time.
#pragma once

// LayerNorm if it centres, and else RMSNorm. The bias is optional.
template <bool center>
void norm(const Row& row) {
  const float *x = row.operands[0], *weight = row.vectors[0], *bias = row.vectors[1];
  const float epsilon = row.numbers[0];
  const int width = row.width;
  float mean = 0;
  if (center) {
    Floats total{};
    for (int i = 0; i < width; i += kLanes) total += load_up_to(x + i, width - i);
    mean = sum_lanes(total) / float(width);
  }
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats centered = load_up_to(x + i, width - i, mean) - mean;
    squares = fma(centered, centered, squares);
  }
  const float inverse = 1 / __builtin_sqrtf(sum_lanes(squares) / float(width) + epsilon);
  for (int i = 0; i < width; i += kLanes) {
    Floats y = (load_up_to(x + i, width - i) - mean) * inverse;
    y *= load_up_to(weight + i, width - i);
    if (bias) y += load_up_to(bias + i, width - i);
    store_up_to(row.out + i, width - i, y);
  }
}

INLINE Floats times_sigmoid(Floats x, Floats of) { return x / (1.0f + exp(-of)); }

// The normal distribution's tail from Abramowitz and Stegun, 7.1.26.
INLINE Floats gelu(Floats x) {
  const Floats z = abs(x) * 0.707106781f;
  const Floats t = 1.0f / fma(z, splat(0.3275911f), splat(1));
  constexpr float kSeries[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Floats series = splat(1.061405429f);
  UNROLL for (float coefficient : kSeries) series = fma(series, t, splat(coefficient));
  const Floats tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

INLINE Floats gelu_tanh(Floats x) {
  return times_sigmoid(x, 1.595769122f * fma(0.044715f * x, x * x, x));
}

INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

INLINE Floats relu(Floats x) { return max(x, Floats{}); }

INLINE Floats sigmoid(Floats x) { return times_sigmoid(splat(1), x); }

INLINE Floats identity(Floats x) { return x; }

// out = activation(x) * gate. The gate is optional.
template <Floats (*activation)(Floats)>
void activate(const Row& row) {
  const float *x = row.operands[0], *gate = row.operands[1];
  for (int i = 0, width = row.width; i < width; i += kLanes) {
    Floats y = activation(load_up_to(x + i, width - i));
    if (gate) y *= load_up_to(gate + i, width - i);
    store_up_to(row.out + i, width - i, y);
  }
}

// gpt-oss's gate. The numbers are the slope of its sigmoid, and the limit. A NaN stays one.
void clamped_swiglu(const Row& row) {
  const Floats slope = splat(row.numbers[0]), limit = splat(row.numbers[1]);
  for (int i = 0, width = row.width; i < width; i += kLanes) {
    const Floats gate = min(load_up_to(row.operands[0] + i, width - i), limit);
    const Floats up = max(min(load_up_to(row.operands[1] + i, width - i), limit), -limit);
    store_up_to(row.out + i, width - i, (up + 1.0f) * times_sigmoid(gate, slope * gate));
  }
}

// out = cap * tanh(x / cap)
void soft_cap(const Row& row) {
  const float cap = row.numbers[0];
  for (int i = 0, width = row.width; i < width; i += kLanes) {
    const Floats x = load_up_to(row.operands[0] + i, width - i), e = exp(abs(x) * (-2 / cap));
    const Floats size = (1.0f - e) / (1.0f + e) * cap;
    store_up_to(row.out + i, width - i, x < 0.0f ? -size : size);
  }
}

// out = exp(rate * softplus(x + bias)), for a few heads.
void decay(const Row& row) {
  for (int i = 0; i < row.width; ++i) {
    const float x = row.operands[0][i] + row.vectors[1][i];
    const float softplus = x > 20 ? x : __builtin_log1pf(__builtin_expf(x));
    row.out[i] = __builtin_expf(row.vectors[0][i] * softplus);
  }
}

// out = x + factor * y
void add(const Row& row) {
  const float *x = row.operands[0], *y = row.operands[1];
  const Floats factor = splat(row.numbers[0]);
  for (int i = 0, width = row.width; i < width; i += kLanes) {
    const int left = width - i;
    store_up_to(row.out + i, left, fma(load_up_to(y + i, left), factor, load_up_to(x + i, left)));
  }
}

// out = factor * x
void scale(const Row& row) {
  for (int i = 0, width = row.width; i < width; i += kLanes) {
    store_up_to(row.out + i, width - i,
                load_up_to(row.operands[0] + i, width - i) * row.numbers[0]);
  }
}

// out = x * weight + bias
void affine(const Row& row) {
  const float *x = row.operands[0], *weight = row.vectors[0], *bias = row.vectors[1];
  for (int i = 0, width = row.width; i < width; i += kLanes) {
    const int left = width - i;
    const Floats gain = load_up_to(weight + i, left);
    store_up_to(row.out + i, left, fma(load_up_to(x + i, left), gain, load_up_to(bias + i, left)));
  }
}

void rotate(const float* x, const float* cos, const float* sin, float* out, int half) {
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Floats a = load_up_to(x + i, left), b = load_up_to(x + half + i, left);
    const Floats c = load_up_to(cos + i, left), s = load_up_to(sin + i, left);
    store_up_to(out + i, left, a * c - b * s);
    store_up_to(out + half + i, left, b * c + a * s);
  }
}

// An insertion sort that skips whole vectors with nothing above the k-th best so far.
void top_k(const float* x, int width, int k, int32_t* indices, float* values) {
  const auto insert = [&](int from, int index, float value) {
    for (; from > 0 && value > values[from - 1]; --from) {
      values[from] = values[from - 1];
      indices[from] = indices[from - 1];
    }
    values[from] = value;
    indices[from] = index;
  };
  for (int i = 0; i < k; ++i) insert(i, i, max(-kInfinity, x[i]));
  for (int i = k; i < width; i += kLanes) {
    if (!any_greater(load_up_to(x + i, width - i, -kInfinity), splat(values[k - 1]))) continue;
    for (int j = i; j < min(i + kLanes, width); ++j) {
      if (x[j] > values[k - 1]) insert(k - 1, j, x[j]);
    }
  }
}

double log_sum_exp(const float* x, int width) {
  Floats largest = splat(-kInfinity);
  for (int i = 0; i < width; i += kLanes) {
    largest = max(largest, load_up_to(x + i, width - i, -kInfinity));
  }
  const float peak = max_lanes(largest);
  // Short f32 sums into a double: a vocabulary's many tiny terms would vanish in one long sum.
  constexpr int kRun = 32 * kLanes;
  double total = 0;
  for (int run = 0; run < width; run += kRun) {
    Floats part{};
    for (int i = run; i < min(run + kRun, width); i += kLanes) {
      part += exp(load_up_to(x + i, width - i, -kInfinity) - peak);
    }
    total += sum_lanes(part);
  }
  return peak + __builtin_log(total);
}

// A router gives the k experts with the best scores their weights, and the others kNotChosen. Its
// numbers are k, and whether the weights add up to 1 before the first vector scales each.
struct Chosen {
  int count;
  int32_t experts[kMaxChosen];
  float values[kMaxChosen];

  Chosen(const Row& row, const float* scores)
      : count(int(min(max(1.0f, row.numbers[0]), float(min(row.width, kMaxChosen))))) {
    top_k(scores, row.width, count, experts, values);
  }

  void write(const Row& row) const {
    for (int i = 0; i < row.width; ++i) row.out[i] = kNotChosen;
    for (int i = 0; i < count; ++i) row.out[experts[i]] = values[i] * row.vectors[0][experts[i]];
  }
};

void softmax_route(const Row& row) {
  const float* logits = row.operands[0];
  Chosen own(row, logits);
  const double total =
      row.numbers[1] ? log_sum_exp(own.values, own.count) : log_sum_exp(logits, row.width);
  for (int i = 0; i < own.count; ++i) own.values[i] = __builtin_expf(float(own.values[i] - total));
  own.write(row);
}

// The second vector is added to the scores, only for choosing.
void sigmoid_route(const Row& row) {
  const auto score = [&](int expert) { return 1 / (1 + __builtin_expf(-row.operands[0][expert])); };
  for (int i = 0; i < row.width; ++i) row.out[i] = score(i) + row.vectors[1][i];
  Chosen own(row, row.out);
  float total = 0;
  for (int i = 0; i < own.count; ++i) total += own.values[i] = score(own.experts[i]);
  for (int i = 0; row.numbers[1] && i < own.count; ++i) own.values[i] /= total + 1e-6f;
  own.write(row);
}

// Each has a class in models/operations.py.
constexpr RowKernel kRowKernels[] = {
    {"rms_norm", norm<false>, 1, 1, 1},
    {"layer_norm", norm<true>, 1, 1, 1},
    {"silu", activate<silu>, 1, 0, 0},
    {"gelu", activate<gelu>, 1, 0, 0},
    {"gelu_tanh", activate<gelu_tanh>, 1, 0, 0},
    {"relu", activate<relu>, 1, 0, 0},
    {"clamped_swiglu", clamped_swiglu, 2, 0, 2},
    {"sigmoid", activate<sigmoid>, 1, 0, 0},
    {"multiply", activate<identity>, 2, 0, 0},
    {"soft_cap", soft_cap, 1, 0, 1},
    {"decay", decay, 1, 2, 0},
    {"softmax_route", softmax_route, 1, 1, 2},
    {"sigmoid_route", sigmoid_route, 1, 2, 2},
    {"add", add, 2, 0, 1},
    {"scale", scale, 1, 0, 1},
    {"affine", affine, 1, 2, 0},
    {},
};
