// The few numbers that every optimiser's kernels read in a step. adamw_decide writes the last two.
#pragma once

// settings (float64), which the host writes before each step
enum { LR, BETA1, BETA2, EPS, WEIGHT_DECAY, MAX_GRAD_NORM, TRAINED_TARGETS };
// verdict: the gradient's norm, and 1 if the update is applied or 0 if it is skipped
enum { GRAD_NORM, APPLIED };
// factors: for clipping, and the two bias corrections
enum { CLIP, M_CORRECTION, V_CORRECTION };
