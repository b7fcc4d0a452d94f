// The loops of quant_avx2.h for codes with a table of levels. Here too, LLVM would spill the sums.
//
// A word has 8 codes for each channel. Its byte b holds code 2b in the low half, and code 2b + 1 in the high half.

#if defined(LEVELS) && defined(AS_REGISTER) && !defined(__AVX512F__) && (LEVELS_AS_BYTES || SLOW_PERMUTES)
#undef USES_AVX2_LOOP
#undef avx2_loop

#define EVERY_CODE as_uint8((ulong4)(0x0706050403020100, 0x0F0E0D0C0B0A0908, 0x0706050403020100, 0x0F0E0D0C0B0A0908))
#define INPUT(byte, nibble, to) "vbroadcastss 8 * " #byte " + 4 * " #nibble "(%[inputs]), " to "\n"
#define EACH_WORD(body)                                       \
  ".p2align 5\n 1: prefetcht0 %c[ahead](%[codes])\n" body     \
  "add $64, %[codes]\n add $32, %[inputs]\n dec %[words]\n jnz 1b"
#define WALKED [codes] "+r"(codes), [inputs] "+r"(inputs), [words] "+r"(words)

#if LEVELS_AS_BYTES
#define USES_AVX2_LOOP(rows, late_bias) (late_bias)

// ymm12 and ymm13 hold four levels for each of the tile's low and high channels, ymm14 an input, and ymm15 a level.
#define LOOK_UP(word) "vpand %[nibbles], " word ", " word "\n vpshufb " word ", %[table], " word "\n"
#define LOW_CODES(word, at) "vmovdqu " at "(%[codes]), " word "\n" LOOK_UP(word)
#define HIGH_CODES(word, at) "vmovdqu " at "(%[codes]), " word "\n vpsrld $4, " word ", " word "\n" LOOK_UP(word)
#define ADD_LEVEL(extract, word, sum) extract ", " word ", %%ymm15\n" TO_FLOAT "vfmadd231ps %%ymm14, %%ymm15, " sum "\n"
#define BYTE(byte, nibble, extract)                                                \
  INPUT(byte, nibble, "%%ymm14") ADD_LEVEL(extract, "%%ymm12", "%[low" #byte "]") \
  ADD_LEVEL(extract, "%%ymm13", "%[high" #byte "]")
#define BYTES(nibble)                                                                                     \
  BYTE(0, nibble, "vpand %[mask0]") BYTE(1, nibble, "vpand %[mask1]") BYTE(2, nibble, "vpand %[mask2]") \
  BYTE(3, nibble, "vpsrld $24")

INLINE void avx2_loop(global const uint* codes, int words, global const float* inputs, float16 sum[4]) {
  const uint8 table = level_bytes((uint16)(EVERY_CODE, EVERY_CODE), -LEVEL_TABLE.s0, 0, 255).lo, third_byte = 0xFF0000;
  float8 low[4], high[4];
  UNROLL for (int c = 0; c < 4; c++) low[c] = sum[c].lo, high[c] = sum[c].hi;
  __asm__(EACH_WORD(BOTH_HALVES(LOW_CODES) BYTES(0) BOTH_HALVES(HIGH_CODES) BYTES(1))
          : SUMS(0), SUMS(1), SUMS(2), SUMS(3), WALKED
          : [table] "x"(table), [nibbles] "x"((uint8)0x0F0F0F0F), [mask0] "x"((uint8)0xFF), [mask1] "x"((uint8)0xFF00),
            [mask2] "m"(third_byte), [ahead] "i"(4 * PREFETCH_WORDS)
          : "ymm12", "ymm13", "ymm14", "ymm15", "cc", "memory");
  UNROLL for (int c = 0; c < 4; c++) sum[c] = (float16)(low[c], high[c]);
}
#else
#define USES_AVX2_LOOP(rows, late_bias) (rows == 1)

// This is word_levels8 of level_lookup.h, from the codes in ymm15. The floats' four bytes are looked up in four tables,
// zipped into pairs, and then into floats. ymm14 keeps the transposed word.
#define ADD_FLOAT(zip, pairs, byte, nibble, sum) \
  zip " " pairs ", %%ymm15\n" INPUT(byte, nibble, "%%ymm13") "vfmadd231ps %%ymm13, %%ymm15, " sum "\n"
#define FLOATS(nibble, half)                                                                          \
  "vpshufb %%ymm15, %[table0], %%ymm13\n vpshufb %%ymm15, %[table1], %%ymm10\n"                       \
  "vpunpcklbw %%ymm10, %%ymm13, %%ymm9\n vpunpckhbw %%ymm10, %%ymm13, %%ymm10\n"                      \
  "vpshufb %%ymm15, %[table2], %%ymm13\n vpshufb %%ymm15, %[table3], %%ymm12\n"                       \
  "vpunpcklbw %%ymm12, %%ymm13, %%ymm11\n vpunpckhbw %%ymm12, %%ymm13, %%ymm12\n"                     \
  ADD_FLOAT("vpunpcklwd", "%%ymm11, %%ymm9", 0, nibble, "%[" half "0]")                               \
  ADD_FLOAT("vpunpckhwd", "%%ymm11, %%ymm9", 1, nibble, "%[" half "1]")                               \
  ADD_FLOAT("vpunpcklwd", "%%ymm12, %%ymm10", 2, nibble, "%[" half "0]")                              \
  ADD_FLOAT("vpunpckhwd", "%%ymm12, %%ymm10", 3, nibble, "%[" half "1]")
#define HALF_WORD(at, half)                                                     \
  "vmovdqu " at "(%[codes]), %%ymm14\n vpshufb %[order], %%ymm14, %%ymm14\n"    \
  "vpand %[nibbles], %%ymm14, %%ymm15\n vpsrld $4, %%ymm14, %%ymm14\n"          \
  FLOATS(0, half) "vpand %[nibbles], %%ymm14, %%ymm15\n" FLOATS(1, half)
#define TABLE(byte) [table##byte] "x"(__builtin_astype(level_byte(EVERY_CODE, byte), uint8))

INLINE void avx2_loop(global const uint* codes, int words, global const float* inputs, float16 sum[4]) {
  const bytes32 order = {BOTH(TRANSPOSED, 0)};  // A shuffle reads only the low four bits of each.
  float8 low[2], high[2];
  UNROLL for (int c = 0; c < 2; c++) low[c] = sum[c].lo, high[c] = sum[c].hi;
  __asm__(EACH_WORD(HALF_WORD("0", "low") HALF_WORD("32", "high"))
          : SUMS(0), SUMS(1), WALKED
          : TABLE(0), TABLE(1), TABLE(2), TABLE(3), [nibbles] "x"((uint8)0x0F0F0F0F), [order] "m"(order),
            [ahead] "i"(4 * PREFETCH_WORDS)
          : "ymm9", "ymm10", "ymm11", "ymm12", "ymm13", "ymm14", "ymm15", "cc", "memory");
  UNROLL for (int c = 0; c < 2; c++) sum[c] = (float16)(low[c], high[c]);
}
#endif
#endif
