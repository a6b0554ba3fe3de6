// Counter-based random numbers.
#pragma once
#include "ptx.cuh"

struct Words {
  u32 at[4];
};

// Philox4x32-10 with a key of 0.
DEVICE Words philox(Words x) {
#pragma unroll
  for (u32 turn = 0; turn < 10; ++turn) {
    u64 first = u64(0xD2511F53) * x.at[0], second = u64(0xCD9E8D57) * x.at[2];
    x = {u32(second >> 32) ^ x.at[1] ^ turn * 0x9E3779B9, u32(second),
         u32(first >> 32) ^ x.at[3] ^ turn * 0xBB67AE85, u32(first)};
  }
  return x;
}
