// Part of simd.cpp's AVX-512 code: the matrix instructions, which Debian's Highway lacks. Written as
// assembly, they need no compiler flags. tests/kernels/cpu/stand_ins has the same in plain C++.

struct Bf16Instructions {
  static HWY_INLINE Vec dot(Vec sum, Pairs a, Pairs b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }

  static HWY_INLINE Pairs round(Vec first, Vec second) {
    Pairs rounded;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded.raw) : "v"(first.raw), "v"(second.raw));
    return rounded;
  }

  static HWY_INLINE Pairs round_paired(Vec first, Vec second) {
    const Pairs lane = hn::Iota(kWords, 0);
    const Pairs order = hn::Or(lane, hn::ShiftLeft<16>(hn::Add(lane, hn::Set(kWords, kLanes))));
    return {_mm512_permutexvar_epi16(order.raw, round(first, second).raw)};
  }
};

// GCC 12's own intrinsics don't tell the compiler which memory they touch.
struct AmxTiles {
  static HWY_INLINE void configure(const TileConfig& config) { asm volatile("ldtilecfg %0" ::"m"(config)); }

  template <int kTile>
  static HWY_INLINE void load(const void* from, size_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
  }

  template <int kTile>
  static HWY_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
  }

  template <int kTile>
  static HWY_INLINE void store(void* to, size_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
  }

  template <int kSums, int kRows, int kColumns>
  static HWY_INLINE void dot() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kRows), "i"(kColumns));
  }
};
