#include "cpu/batch_norm.h"

#include <cmath>
#include <cstring>
#include <vector>

namespace gcnkern::cpu {
namespace {

constexpr int64_t kElementsPerThread = 1 << 14;
// Rows are cut into chunks by the shape alone, so that sums do not depend on the threads.
constexpr int64_t kMostChunks = 64, kFewestChunkRows = 128;

int64_t chunks_of(const Batch& batch) {
  const int64_t most = std::min(
      {kMostChunks, batch.rows / kFewestChunkRows, batch.rows * batch.width / kElementsPerThread});
  int64_t chunks = 1;
  while (2 * chunks <= most) chunks *= 2;
  return chunks;
}

// Each chunk has its own two vectors of sums.
void run(const ThreadPool& pool, const ColumnPass& pass) {
  const int64_t rows = pass.batch.rows, chunks = chunks_of(pass.batch);
  share_tasks(pool, pool.size, chunks, [&](int64_t chunk, int64_t) {
    ColumnPass own = pass;
    if (own.sums) own.sums += chunk * 2 * pass.batch.width;
    selected_kernels().column_pass(own, {rows * chunk / chunks, rows * (chunk + 1) / chunks});
  });
}

std::vector<double> column_sums(const ThreadPool& pool, const Batch& batch, const float* center) {
  const int64_t size = 2 * batch.width, chunks = chunks_of(batch);
  std::vector<double> sums(chunks * size);
  run(pool, {batch, center, sums.data()});
  for (int64_t chunk = 1; chunk < chunks; ++chunk) {
    for (int64_t at = 0; at < size; ++at) sums[at] += sums[chunk * size + at];
  }
  return sums;
}

// Any finite number near the column would do, as the sums about it are kept in double.
std::vector<float> center_of(const Batch& batch) {
  std::vector<float> center(batch.width);
  for (int64_t at = 0; at < batch.width; ++at) {
    const uint32_t bits = batch.dtype == Dtype::kFloat32
                              ? static_cast<const uint32_t*>(batch.x)[at]
                              : uint32_t{static_cast<const uint16_t*>(batch.x)[at]} << 16;
    std::memcpy(&center[at], &bits, sizeof bits);
    if (!std::isfinite(center[at])) center[at] = 0;
  }
  return center;
}

float inverse_deviation(const BatchNorm& norm, int64_t at) {
  return 1 / std::sqrt(norm.variance[at] + static_cast<float>(norm.eps));
}

float scale(const BatchNorm& norm, int64_t at) {
  return inverse_deviation(norm, at) * (norm.weight ? norm.weight[at] : 1);
}

}  // namespace

void batch_moments(const ThreadPool& pool, const Batch& batch, float* mean, float* variance,
                   const RunningMoments& running) {
  const std::vector<float> center = center_of(batch);
  const std::vector<double> sums = column_sums(pool, batch, center.data());
  const auto update = [&](float* averages, int64_t at, double value) {
    if (averages) averages[at] = running.momentum * value + (1 - running.momentum) * averages[at];
  };
  for (int64_t at = 0; at < batch.width; ++at) {
    const double shift = sums[at] / batch.rows;
    const double squares = std::max(sums[batch.width + at] - shift * sums[at], 0.0);
    mean[at] = center[at] + shift;
    variance[at] = squares / batch.rows;
    update(running.mean, at, mean[at]);
    update(running.variance, at, squares / (batch.rows - 1));
  }
}

void batch_norm_forward(const ThreadPool& pool, const Batch& batch, const BatchNorm& norm,
                        void* y) {
  std::vector<float> slope(batch.width), zeros(batch.width);
  for (int64_t at = 0; at < batch.width; ++at) slope[at] = scale(norm, at);
  run(pool, {batch, norm.mean, nullptr, y, slope.data(), norm.bias ? norm.bias : zeros.data()});
}

void batch_norm_backward(const ThreadPool& pool, const Batch& batch, const BatchNorm& norm,
                         bool training, const BatchNormGradients& to) {
  const std::vector<double> sums = column_sums(pool, batch, norm.mean);
  std::vector<float> slope(batch.width), offset(batch.width), gain(batch.width);
  for (int64_t at = 0; at < batch.width; ++at) {
    const double inverse = inverse_deviation(norm, at), products = sums[batch.width + at];
    to.bias[at] = sums[at];
    to.weight[at] = products * inverse;
    gain[at] = scale(norm, at);
    slope[at] = -gain[at] * products * inverse * inverse / batch.rows;
    offset[at] = -gain[at] * sums[at] / batch.rows;
  }
  if (!to.x) return;
  if (training) {
    return run(pool, {batch, norm.mean, nullptr, to.x, slope.data(), offset.data(), gain.data()});
  }
  const std::vector<float> zeros(batch.width);
  const Batch grad{batch.dtype, batch.rows, batch.width, batch.grad};
  run(pool, {grad, zeros.data(), nullptr, to.x, gain.data(), zeros.data()});
}

}  // namespace gcnkern::cpu
