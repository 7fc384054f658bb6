// Instructions that Highway's targets do not tell apart.
#pragma once

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace narrowcast::cpu {

// Each counts only within the Highway target that it extends, which vouches for the registers.
struct Instructions {
  bool avx_vnni = false;
  bool avx512_vnni = false;
  bool avx512_bf16 = false;
};

inline Instructions instructions() {
  Instructions has;
#ifdef __x86_64__
  unsigned a = 0;
  unsigned b = 0;
  unsigned c = 0;
  unsigned d = 0;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d) == 0) return has;
  has.avx512_vnni = (c >> 11 & 1) != 0;
  if (a == 0) return has;  // the last subleaf
  __get_cpuid_count(7, 1, &a, &b, &c, &d);
  has.avx_vnni = (a >> 4 & 1) != 0;
  has.avx512_bf16 = (a >> 5 & 1) != 0;
#endif
  return has;
}

}  // namespace narrowcast::cpu
