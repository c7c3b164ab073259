// Both devices compile each operation in this list, and register it under its name.
//
// Its schema is (offsets, columns, plan, order, the inputs, any setting) -> the outputs. With
// several outputs, a last bool says whether to make more than the first; if not, the others are
// empty. With an output for each head, a last int gives their number.
#pragma once

#include "common/attention.h"

namespace gcnkern {

using Operations =
    OperationList<SampledProduct, Extremum, WinnerProduct, WinnerSample, HeadProduct, HeadSample,
                  FeatureProduct, FeatureSample, LeakyProduct, LeakySample, GatedProduct,
                  GatedSample, SoftmaxSums, SoftmaxShares, SoftmaxChanges>;

}  // namespace gcnkern
