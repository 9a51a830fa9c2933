/* All that differs between instruction sets: the width of a vector, the shape of the register tile, and ten operations.
 * Everything else is written with these and with the operators of the compiler's vector types.
 *
 * A vector has TKV_LANES floats. A tile of the matrix product has TKV_TILE_ROWS x TKV_TILE_VECTORS vectors of sums,
 * which fit in the registers together with one row of b and one element of a. */

#if defined(TKV_AVX512)
#define TKV_ISA avx512
#ifdef TKI_SIMULATED_AVX512
#define TKV_TARGET
#else
#define TKV_TARGET __attribute__((target(TKI_AVX512 ",fma,prfchw")))
#endif
#define TKV_LANES 16
#define TKV_TILE_ROWS 6
#define TKV_TILE_VECTORS 4
#elif defined(TKV_AVX2)
#define TKV_ISA avx2
#define TKV_TARGET __attribute__((target("avx2,fma,f16c,prfchw")))
#define TKV_LANES 8
#define TKV_TILE_ROWS 6
#define TKV_TILE_VECTORS 2
#elif defined(TKV_NEON)
#define TKV_ISA neon
#define TKV_TARGET
#define TKV_LANES 4
#define TKV_TILE_ROWS 6
#define TKV_TILE_VECTORS 4
#else
#define TKV_ISA portable
#define TKV_TARGET
#define TKV_LANES 4
#define TKV_TILE_ROWS 4
#define TKV_TILE_VECTORS 2
#endif

#define TKV_TILE_COLUMNS ((int64_t)TKV_TILE_VECTORS * TKV_LANES)

/* Attention has a tile of its own, which is no wider than a small head. */
#ifdef TKV_AVX512
#define TKV_STRIP_ROWS 8
#define TKV_STRIP_VECTORS 2
#else
#define TKV_STRIP_ROWS TKV_TILE_ROWS
#define TKV_STRIP_VECTORS TKV_TILE_VECTORS
#endif
#define TKV_STRIP_COLUMNS ((int64_t)TKV_STRIP_VECTORS * TKV_LANES)

/* Nothing is left to the compiler's choice: a function is either always or never inlined. */
#define TKV_FUNCTION static __attribute__((noinline)) TKV_TARGET
#define TKV_INLINE static inline __attribute__((always_inline)) TKV_TARGET

#define tkv_float TKV(floats)
#define tkv_int TKV(ints)
#define tkv_bits TKV(bits)
#define tkv_short TKV(shorts)
typedef float tkv_float __attribute__((vector_size(4 * TKV_LANES)));
typedef int32_t tkv_int __attribute__((vector_size(4 * TKV_LANES))); /* also a comparison's result: -1 or 0 */
typedef uint32_t tkv_bits __attribute__((vector_size(4 * TKV_LANES)));
typedef uint16_t tkv_short __attribute__((vector_size(2 * TKV_LANES)));

#define tkv_all TKV(all)           /* x in every lane */
#define tkv_fma TKV(fma)           /* a b + c */
#define tkv_max TKV(max)           /* the larger of a and b; NaN if b is NaN */
#define tkv_sqrt TKV(sqrt)         /* correctly rounded */
#define tkv_zip_low TKV(zip_low)   /* a0 b0 a1 b1 ..., from the first halves of a and b */
#define tkv_zip_high TKV(zip_high) /* the same from their second halves */
#define tkv_extend TKV(extend)     /* 16-bit to 32-bit integers, with zeros in front */
#define tkv_shorten TKV(shorten)   /* 32-bit to 16-bit integers, for values that fit */
#define tkv_from_f16 TKV(from_f16) /* fp16 to fp32 */
#define tkv_to_f16 TKV(to_f16)     /* fp32 to the nearest fp16 */

#if defined(TKV_AVX512)
/* The masked forms, with every lane on, spare g++ a false warning about the undefined source of the plain ones. */
TKV_INLINE tkv_float tkv_all(float x) { return _mm512_set1_ps(x); }
TKV_INLINE tkv_float tkv_fma(tkv_float a, tkv_float b, tkv_float c) { return _mm512_fmadd_ps(a, b, c); }
TKV_INLINE tkv_float tkv_max(tkv_float a, tkv_float b) { return _mm512_maskz_max_ps(0xFFFF, a, b); }
TKV_INLINE tkv_float tkv_sqrt(tkv_float a) { return _mm512_mask_sqrt_ps(a, 0xFFFF, a); }
TKV_INLINE tkv_float tkv_zip_low(tkv_float a, tkv_float b) {
    return _mm512_permutex2var_ps(a, _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0), b);
}
TKV_INLINE tkv_float tkv_zip_high(tkv_float a, tkv_float b) {
    return _mm512_permutex2var_ps(a, _mm512_set_epi32(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8), b);
}
TKV_INLINE tkv_bits tkv_extend(tkv_short a) { return (tkv_bits)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)a); }
TKV_INLINE tkv_short tkv_shorten(tkv_bits a) { return (tkv_short)_mm512_maskz_cvtepi32_epi16(0xFFFF, (__m512i)a); }
TKV_INLINE tkv_float tkv_from_f16(tkv_short a) { return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)a); }
TKV_INLINE tkv_short tkv_to_f16(tkv_float a) { return (tkv_short)_mm512_maskz_cvtps_ph(0xFFFF, a, 0); }
#elif defined(TKV_AVX2)
TKV_INLINE tkv_float tkv_all(float x) { return _mm256_set1_ps(x); }
TKV_INLINE tkv_float tkv_fma(tkv_float a, tkv_float b, tkv_float c) { return _mm256_fmadd_ps(a, b, c); }
TKV_INLINE tkv_float tkv_max(tkv_float a, tkv_float b) { return _mm256_max_ps(a, b); }
TKV_INLINE tkv_float tkv_sqrt(tkv_float a) { return _mm256_sqrt_ps(a); }
/* AVX2 zips within each 128-bit half. 0x20 then picks the low halves of both results, and 0x31 their high halves. */
TKV_INLINE tkv_float tkv_zip_low(tkv_float a, tkv_float b) {
    return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x20);
}
TKV_INLINE tkv_float tkv_zip_high(tkv_float a, tkv_float b) {
    return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x31);
}
TKV_INLINE tkv_bits tkv_extend(tkv_short a) { return (tkv_bits)_mm256_cvtepu16_epi32((__m128i)a); }
TKV_INLINE tkv_short tkv_shorten(tkv_bits a) {
    return (tkv_short)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)a), _mm256_extracti128_si256((__m256i)a, 1));
}
TKV_INLINE tkv_float tkv_from_f16(tkv_short a) { return _mm256_cvtph_ps((__m128i)a); }
TKV_INLINE tkv_short tkv_to_f16(tkv_float a) { return (tkv_short)_mm256_cvtps_ph(a, 0); }
#elif defined(TKV_NEON)
TKV_INLINE tkv_float tkv_all(float x) { return vdupq_n_f32(x); }
TKV_INLINE tkv_float tkv_fma(tkv_float a, tkv_float b, tkv_float c) { return vfmaq_f32(c, a, b); }
TKV_INLINE tkv_float tkv_max(tkv_float a, tkv_float b) { return vmaxq_f32(a, b); }
TKV_INLINE tkv_float tkv_sqrt(tkv_float a) { return vsqrtq_f32(a); }
TKV_INLINE tkv_float tkv_zip_low(tkv_float a, tkv_float b) { return vzip1q_f32(a, b); }
TKV_INLINE tkv_float tkv_zip_high(tkv_float a, tkv_float b) { return vzip2q_f32(a, b); }
TKV_INLINE tkv_bits tkv_extend(tkv_short a) { return vmovl_u16(a); }
TKV_INLINE tkv_short tkv_shorten(tkv_bits a) { return vmovn_u32(a); }
TKV_INLINE tkv_float tkv_from_f16(tkv_short a) { return vcvt_f32_f16(vreinterpret_f16_u16(a)); }
TKV_INLINE tkv_short tkv_to_f16(tkv_float a) { return vreinterpret_u16_f16(vcvt_f16_f32(a)); }
#else
TKV_INLINE tkv_float TKV(four)(float a, float b, float c, float d) {
    tkv_float lanes = {a, b, c, d};
    return lanes;
}
TKV_INLINE tkv_float tkv_all(float x) { return TKV(four)(x, x, x, x); }
TKV_INLINE tkv_float tkv_fma(tkv_float a, tkv_float b, tkv_float c) { return a * b + c; }
TKV_INLINE tkv_float tkv_max(tkv_float a, tkv_float b) {
    const tkv_int a_is_larger = a > b;
    return (tkv_float)(((tkv_int)a & a_is_larger) | ((tkv_int)b & ~a_is_larger));
}
TKV_INLINE tkv_float tkv_sqrt(tkv_float a) { return TKV(four)(sqrtf(a[0]), sqrtf(a[1]), sqrtf(a[2]), sqrtf(a[3])); }
TKV_INLINE tkv_float tkv_zip_low(tkv_float a, tkv_float b) { return TKV(four)(a[0], b[0], a[1], b[1]); }
TKV_INLINE tkv_float tkv_zip_high(tkv_float a, tkv_float b) { return TKV(four)(a[2], b[2], a[3], b[3]); }
TKV_INLINE tkv_bits tkv_extend(tkv_short a) { return __builtin_convertvector(a, tkv_bits); }
TKV_INLINE tkv_short tkv_shorten(tkv_bits a) { return __builtin_convertvector(a, tkv_short); }
TKV_INLINE tkv_float tkv_from_f16(tkv_short a) {
    return TKV(four)(tki_f16_to_float(a[0]), tki_f16_to_float(a[1]), tki_f16_to_float(a[2]), tki_f16_to_float(a[3]));
}
TKV_INLINE tkv_short tkv_to_f16(tkv_float a) {
    tkv_short lanes = {tki_f16_from(a[0]), tki_f16_from(a[1]), tki_f16_from(a[2]), tki_f16_from(a[3])};
    return lanes;
}
#endif
