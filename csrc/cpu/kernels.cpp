// Compiled once per instruction set, with GCNKERN_ISA naming it.
#include "cpu/kernels.h"

#include "cpu/collect.h"
#include "cpu/step.h"

#define GCNKERN_QUOTE(name) #name
#define GCNKERN_NAME_OF(name) GCNKERN_QUOTE(name)

namespace gcnkern::cpu {
namespace {

void spmm(const Operator& op, Dtype dtype, const Step& step, const Block& block, bool prefetch) {
  with_storage_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    reduce_rows<Product, T>(Product::walk_of(op, step), block, prefetch,
                            StepFinish<T>(op, step, block.signal));
  });
}

void collect(const Collection& work, Dtype dtype, const Block& block, void* dots) {
  with_storage_type(dtype, [&](auto zero) { collect_block<decltype(zero)>(work, block, dots); });
}

}  // namespace

namespace GCNKERN_ISA {
void walk(const Walk&, const Signals&, const Block&, bool);  // in walk_kernels.cpp
void mix(const Mixing&, Dtype, const Block&);                // in mix_kernels.cpp
void dropout(const Dropout&, Range);                         // in dropout_kernels.cpp
void softplus(const Softplus&, Range);                       // in softplus_kernels.cpp
void column_pass(const ColumnPass&, Range);                  // in batch_norm_kernels.cpp
extern const DenseKernels dense;                             // in dense_kernels.cpp
}  // namespace GCNKERN_ISA

namespace sets {
using namespace cpu::GCNKERN_ISA;
extern const Kernels GCNKERN_ISA{
    GCNKERN_NAME_OF(GCNKERN_ISA), spmm, walk, collect, mix, dense, dropout, softplus, column_pass};
}  // namespace sets

}  // namespace gcnkern::cpu
