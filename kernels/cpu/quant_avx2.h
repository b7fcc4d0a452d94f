// The loop of quant_float.h for one row and whole groups of words, with AVX2. It needs exactly the 16 registers, and
// LLVM would spill some sums. Each code takes two vector instructions, and there are few others.
//
// ymm12 and ymm13 hold a word of the tile's low and high channels, ymm14 an input, and ymm15 a code. The assembler
// unrolls a group: .Lplace counts its words and .Lslot its codes.

// A compiler for SPIR, as Intel's and Oclgrind are, cannot set the mode of the CPU that it runs on.
#ifndef __SSE__
#undef SUBNORMAL
#define SUBNORMAL 0
#endif

// The bits of a word whose codes are masked between two shifts. They have at most four codes, for four masks.
#define SPAN (BITS == 2 ? 8 : 16)
#ifdef LEVELS  // Their bytes are masked in place, except the last, which is shifted down.
#define POSITION(slot) (LEVELS_AS_BYTES * ((slot) % 8 / 2 % 3 * 8))
#else
#define POSITION(slot) (CODE_SHIFT(slot) % SPAN)
#endif

#if SUBNORMAL
#define TO_FLOAT ""
#else
#define TO_FLOAT "vcvtdq2ps %%ymm15, %%ymm15\n"
#endif
#define BOTH_HALVES(step) step("%%ymm12", "0") step("%%ymm13", "32")
#define SUMS(n) [low##n] "+x"(low[n]), [high##n] "+x"(high[n])

#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(LEVELS)
#define USES_AVX2_LOOP(rows, late_bias) (late_bias)

#define LOAD(word, at) "vmovdqu 64 * .Lplace + " at "(%[codes]), " word "\n"

// By Horner's rule, as each stored word is shifted by SPARE_PLANES less than the one before.
#define JOIN(word, at)                                             \
  ".if .Lshift >= %c[planes]\n"                                    \
  "  vmovdqu 64 * .Lstored + " at "(%[codes]), " word "\n"         \
  ".else\n"                                                        \
  "  vpxor 64 * .Lstored + " at "(%[codes]), " word ", " word "\n" \
  ".endif\n"                                                       \
  ".if .Lshift > 8 - %c[planes]\n"                                 \
  "  vpsrld $8 - %c[planes], " word ", " word "\n"                 \
  ".else\n"                                                        \
  "  vpsrld $.Lshift, " word ", " word "\n"                        \
  ".endif\n"

// A load from a later byte serves as a shift, and needs no vector unit. It must not pass the group's end.
#define NEXT_SPAN(word, at)                                                      \
  ".set .Lat, 64 * .Lplace + " at " + .Lslot %% %c[per_word] / %c[per_byte]\n"   \
  ".if .Lat + 32 <= 64 * %c[stored]\n"                                           \
  "  vmovdqu .Lat(%[codes]), " word "\n"                                         \
  ".else\n"                                                                      \
  "  vpsrld %[span], " word ", " word "\n"                                       \
  ".endif\n"

#define MULTIPLY(word, n, half) \
  "vpand %[mask" #n "], " word ", %%ymm15\n" TO_FLOAT "vfmadd231ps %%ymm14, %%ymm15, %[" half #n "]\n"
#define CODE(n)                                                                                                 \
  ".if .Lslot %% %c[per_word] && .Lslot %% %c[per_span] == 0\n" BOTH_HALVES(NEXT_SPAN) ".endif\n"               \
  "vbroadcastss 4 * .Lslot(%[inputs]), %%ymm14\n" MULTIPLY("%%ymm12", n, "low") MULTIPLY("%%ymm13", n, "high") \
  ".set .Lslot, .Lslot + 1\n"

#define MASK(n) [mask##n] "x"((uint8)(CODE_MASK << POSITION(n)))

INLINE void avx2_loop(global const uint* codes, int groups, global const float* inputs, float16 sum[4]) {
  float8 low[4], high[4];
  UNROLL for (int c = 0; c < 4; c++) low[c] = sum[c].lo, high[c] = sum[c].hi;
  __asm__(".p2align 5\n 1: .set .Lslot, 0\n"
          ".rept %c[group_words]\n"
          "  .set .Lplace, .Lslot / %c[per_word]\n"
          "  .if .Lplace < %c[stored]\n" BOTH_HALVES(LOAD)
          "    prefetcht0 64 * .Lplace + %c[ahead](%[codes])\n"
          "  .else\n"
          "    .set .Lstored, 0\n"
          "    .rept %c[stored]\n"
          "      .set .Lshift, (.Lplace - %c[stored] + 1) * %c[planes] - .Lstored * (8 - %c[planes])\n"  // JOIN_SHIFT
          "      .if .Lshift > 0 && .Lshift < 8\n" BOTH_HALVES(JOIN) ".endif\n"
          "      .set .Lstored, .Lstored + 1\n"
          "    .endr\n"
          "  .endif\n"
          "  .rept %c[per_word] / 4\n" CODE(0) CODE(1) CODE(2) CODE(3) ".endr\n"
          ".endr\n"
          "add $64 * %c[stored], %[codes]\n add $4 * .Lslot, %[inputs]\n dec %[groups]\n jnz 1b"
          : SUMS(0), SUMS(1), SUMS(2), SUMS(3), [codes] "+r"(codes), [inputs] "+r"(inputs), [groups] "+r"(groups)
          : MASK(0), MASK(1), MASK(2), MASK(3), [ahead] "i"(4 * PREFETCH_WORDS), [planes] "i"(PLANES),
            [group_words] "i"(GROUP_WORDS), [stored] "i"(GROUP_STORED), [per_word] "i"(PER_WORD),
            [per_byte] "i"(PER_BYTE), [span] "i"(SPAN), [per_span] "i"(SPAN / 8 * PER_BYTE)
          : "ymm12", "ymm13", "ymm14", "ymm15", "cc", "memory");
  UNROLL for (int c = 0; c < 4; c++) sum[c] = (float16)(low[c], high[c]);
}
#else
#define USES_AVX2_LOOP(rows, late_bias) 0
#define avx2_loop(...)
#endif
