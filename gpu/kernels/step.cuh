// What the optimisers share: the few numbers that their kernels read, and the weights' step.
#pragma once
#include "values.cuh"

// settings (float64), which the host writes before each step
enum { LR, BETA1, BETA2, EPS, WEIGHT_DECAY, MAX_GRAD_NORM, TRAINED_TARGETS };
// verdict: the gradient's norm, and 1 if the update is applied or 0 if it is skipped
enum { GRAD_NORM, APPLIED };
// factors: for clipping, and the two bias corrections
enum { CLIP, M_CORRECTION, V_CORRECTION };

// The weights after a step against `direction`, with decoupled weight decay if `decays` is 1.
DEVICE Values<4> descend(
    Values<4> w, Values<4> direction, const double* settings, float lr_scale, float decays) {
  float lr = float(settings[LR]) * lr_scale, decay = float(settings[WEIGHT_DECAY]) * decays;
  return w - lr * (decay * w + direction);
}
