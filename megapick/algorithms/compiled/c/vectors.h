// Vectors of LANES floats: the one file that knows AVX-512, AVX2 and NEON apart. The others ask
// for a feature, such as HAS_PAIRS. targets.py defines those, with LANES, REGISTERS and MOST_VECTORS.

#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define LOW_PAIRS 0, 1, 16, 17, 2, 3, 18, 19, 4, 5, 20, 21, 6, 7, 22, 23
#define HIGH_PAIRS 8, 9, 24, 25, 10, 11, 26, 27, 12, 13, 28, 29, 14, 15, 30, 31
#elif defined(__AVX2__)
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14
#define LOW_PAIRS 0, 1, 8, 9, 2, 3, 10, 11
#define HIGH_PAIRS 4, 5, 12, 13, 6, 7, 14, 15
#elif defined(__aarch64__)
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#define EVEN_LANES 0, 2, 4, 6
#define LOW_PAIRS 0, 1, 4, 5
#define HIGH_PAIRS 2, 3, 6, 7
#else
#error "the kernels need AVX2, AVX-512 or NEON"
#endif

#if defined(__aarch64__)
#include <arm_neon.h>
#define VECTOR_REGISTER "w"  // the constraint in an `asm` statement
#else
#include <immintrin.h>
#define VECTOR_REGISTER "v"
#endif

#ifdef __clang__
#define INTERLEAVE(a, b, halves) __builtin_shufflevector(a, b, halves)
#define UNROLLED _Pragma("unroll")
#else
#define INTERLEAVE(a, b, halves) __builtin_shuffle(a, b, (ivec){halves})
#define UNROLLED _Pragma("GCC unroll 32")
#endif

#define INLINE static inline __attribute__((always_inline))
#define OUT_OF_LINE static __attribute__((noinline))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define EACH(i, count) for (long i = 0; i < (count); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
// Where the i-th of so many near-equal parts begins.
#define PART(total, i, parts) ((total) * (i) / (parts))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint64_t wide_vec __attribute__((vector_size(4 * LANES)));

INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec load(const float *from) { return *(const vec *)from; }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)(((ivec)yes & mask) | ((ivec)no & ~mask)); }

INLINE ivec first_lanes(long count) {
    static const int32_t ramp[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const ivec *)ramp < (int32_t)count;
}

// The first `count` lanes, and zeros. No memory past them is touched. A sanitizer sees no masks.
INLINE vec load_some(const float *from, long count) {
#if defined(__AVX512F__) && !defined(SANITIZED)
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#else
    if (LIKELY(count == LANES)) return load(from);
#if defined(__AVX2__) && !defined(SANITIZED)
    return _mm256_maskload_ps(from, (__m256i)first_lanes(count));
#else
    vec v = {0};
    EACH(i, MIN(count, LANES - 1)) v[i] = from[i];
    return v;
#endif
#endif
}

INLINE void store_some(float *to, vec v, long count) {
#if defined(__AVX512F__) && !defined(SANITIZED)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#else
    if (LIKELY(count == LANES)) *(vec *)to = v;
#if defined(__AVX2__) && !defined(SANITIZED)
    else _mm256_maskstore_ps(to, (__m256i)first_lanes(count), v);
#else
    else EACH(i, MIN(count, LANES - 1)) to[i] = v[i];
#endif
#endif
}

// The first `count` lanes, to places `stride` apart. What lies between them stays.
INLINE void store_spaced(float *to, long stride, vec v, long count) {
#if defined(__AVX512F__) && !defined(SANITIZED)
    if (stride == 2) {
        const uint32_t places = 0x55555555ul >> 2 * (LANES - count);
        _mm512_mask_storeu_ps(to, places, INTERLEAVE(v, v, LOW_HALVES));
        return _mm512_mask_storeu_ps(to + LANES, places >> LANES, INTERLEAVE(v, v, HIGH_HALVES));
    }
#endif
    const union { vec whole; float lane[LANES]; } parts = {v};
    if (LIKELY(count == LANES)) UNROLLED for (int i = 0; i < LANES; i++) to[i * stride] = parts.lane[i];
    else EACH(i, count) to[i * stride] = parts.lane[i];
}

// Every fused multiply-add is written out, and the compiler may make no other. So the bits follow
// from the source, whichever compiler builds it.
// In `larger` and `at_most` a NaN in `v` stays: x86 returns the second operand if either is one.
#if defined(__AVX512F__)
INLINE vec madd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec low, vec v) { return _mm512_max_ps(low, v); }
INLINE vec at_most(float high, vec v) { return _mm512_min_ps(splat(high), v); }
INLINE vec square_root(vec v) { return _mm512_sqrt_ps(v); }
INLINE wide_vec multiply_neighbours(uvec v) { return (wide_vec)_mm512_mul_epu32((__m512i)v, (__m512i)((wide_vec)v >> 32)); }
INLINE vec load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vec load_bfloat16(const void *from) { return (vec)((ivec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16); }
#elif defined(__AVX2__)
INLINE vec madd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec low, vec v) { return _mm256_max_ps(low, v); }
INLINE vec at_most(float high, vec v) { return _mm256_min_ps(splat(high), v); }
INLINE vec square_root(vec v) { return _mm256_sqrt_ps(v); }
INLINE wide_vec multiply_neighbours(uvec v) { return (wide_vec)_mm256_mul_epu32((__m256i)v, (__m256i)((wide_vec)v >> 32)); }
INLINE vec load_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vec load_bfloat16(const void *from) { return (vec)((ivec)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16); }
#else
INLINE vec madd(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec larger(vec low, vec v) { return vmaxq_f32(low, v); }
INLINE vec at_most(float high, vec v) { return vminq_f32(splat(high), v); }
INLINE vec square_root(vec v) { return vsqrtq_f32(v); }
INLINE wide_vec multiply_neighbours(uvec v) { return (wide_vec)vmull_u32(vmovn_u64((uint64x2_t)v), vshrn_n_u64((uint64x2_t)v, 32)); }
INLINE vec load_float16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE vec load_bfloat16(const void *from) { return (vec)vshll_n_u16(vld1_u16(from), 16); }
#endif

// LANES numbers of 16 bits.
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

#if defined(__AVX512F__)
INLINE halves to_float16s(vec v) { return (halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__AVX2__)
INLINE halves to_float16s(vec v) { return (halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#else
INLINE halves to_float16s(vec v) { return (halves)vcvt_f16_f32(v); }
#endif
INLINE uint16_t to_float16(float value) { return to_float16s(splat(value))[0]; }

INLINE void store_some_halves(uint16_t *to, halves v, long count) {
#if defined(__AVX512F__) && !defined(SANITIZED)
    _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)v);
#else
    if (LIKELY(count == LANES)) memcpy(to, &v, sizeof v);
    else memcpy(to, &v, 2 * count);
#endif
}

// `madd` in place. With nearly all registers taken, gcc would move the sums about, and spill them.
INLINE vec add_product(vec sum, vec a, vec b) {
#if defined(__aarch64__)
    return madd(a, b, sum);
#else
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#endif
}

// The same, where the vectors hold half as many doubles.
INLINE vec add_doubles(vec sum, vec a, vec b) {
#if defined(__aarch64__)
    return (vec)vfmaq_f64((float64x2_t)sum, (float64x2_t)a, (float64x2_t)b);
#else
    __asm__("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#endif
}

INLINE vec at_least(float low, vec v) { return larger(splat(low), v); }
INLINE vec magnitude_of(vec v) { return (vec)((ivec)v & INT32_MAX); }

// The magnitudes of a NaN and a number may come out as either. `lanes_less` gives a bit for each lane.
#define ALL_LANES ((1u << LANES) - 1)
#if defined(__AVX512F__)
INLINE vec larger_magnitude(vec a, vec b) { return _mm512_range_ps(a, b, 11); }
INLINE vec smaller_magnitude(vec a, vec b) { return _mm512_range_ps(a, b, 10); }
INLINE unsigned lanes_less(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
#else
INLINE vec larger_magnitude(vec a, vec b) { return larger(magnitude_of(a), magnitude_of(b)); }
#if defined(__AVX2__)
INLINE vec smaller_magnitude(vec a, vec b) { return _mm256_min_ps(magnitude_of(a), magnitude_of(b)); }
INLINE unsigned lanes_less(vec a, vec b) { return _mm256_movemask_ps((__m256)(a < b)); }
#else
INLINE vec smaller_magnitude(vec a, vec b) { return vminq_f32(magnitude_of(a), magnitude_of(b)); }
INLINE unsigned lanes_less(vec a, vec b) { return vaddvq_u32((uint32x4_t)((a < b) & (ivec){1, 2, 4, 8})); }
#endif
#endif

#if HAS_PAIRS
// In assembly, so that the one build serves processors that lack these instructions too.
// Each lane of `a` and `b` holds two bfloat16 numbers. As in oneDNN, subnormals count as zero.
INLINE vec add_pairs(vec sum, vec a, vec b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE vec load_some_bfloat16(const uint16_t *from, long count) {
#ifdef SANITIZED
    EACH(i, count) (void)((const volatile uint16_t *)from)[i];
#endif
    return (vec)((ivec)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16((1u << count) - 1, from)) << 16);
}

INLINE void store_some_bfloat16(uint16_t *to, vec v, long count) {
#ifdef SANITIZED
    EACH(i, count) to[i] = 0;
#endif
    __m256i rounded;
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(v));
    _mm256_mask_storeu_epi16(to, (1u << count) - 1, rounded);
}
#else
#define add_pairs add_product  // never called
#endif

// Each lane of `a` holds four inputs, from LEAST_BYTE to LEAST_BYTE + 255, and each of `b` four signed weights.
// The sums are 32-bit integers, in the type of floats since gcc would spill them at a cast.
// Nothing saturates. `store_bytes` writes LANES such inputs, and takes one that is too large for the largest.
#if defined(__aarch64__)
#define LEAST_BYTE -128
INLINE vec add_split_quads(vec sum, vec a, vec b) {
    const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)a), vget_low_s8((int8x16_t)b)), high = vmull_high_s8((int8x16_t)a, (int8x16_t)b);
    return (vec)((ivec)sum + vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high)));
}
INLINE vec add_quads(vec sum, vec a, vec b) {
#ifdef __ARM_FEATURE_DOTPROD
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
#else  // the one build serves processors that lack it too
    __asm__(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
#endif
    return sum;
}
INLINE ivec larger_integer(ivec a, ivec b) { return vmaxq_s32(a, b); }
INLINE ivec nearest_integer(vec v) { return vcvtnq_s32_f32(v); }
INLINE void store_bytes(void *to, ivec v) {
    const int8x8_t bytes = vqmovn_s16(vcombine_s16(vmovn_s32(v), vdup_n_s16(0)));
    memcpy(to, &bytes, LANES);
}
#else
#define LEAST_BYTE 0
#if defined(__AVX512F__)
INLINE ivec dot_of_shorts(ivec a, ivec b) { return (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
INLINE ivec larger_integer(ivec a, ivec b) { return (ivec)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE ivec nearest_integer(vec v) { return (ivec)_mm512_cvtps_epi32(v); }
INLINE void store_bytes(void *to, ivec v) { _mm_storeu_si128(to, _mm512_cvtusepi32_epi8((__m512i)v)); }
#else
INLINE ivec dot_of_shorts(ivec a, ivec b) { return (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE ivec larger_integer(ivec a, ivec b) { return (ivec)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE ivec nearest_integer(vec v) { return (ivec)_mm256_cvtps_epi32(v); }
INLINE void store_bytes(void *to, ivec v) {
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    _mm_storel_epi64(to, _mm_packus_epi16(shorts, shorts));
}
#endif
INLINE vec add_split_quads(vec sum, vec a, vec b) {
    typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
    typedef uint16_t bits __attribute__((vector_size(4 * LANES)));
    const ivec even = dot_of_shorts((ivec)((bits)a & 255), (ivec)((shorts)((bits)b << 8) >> 8));
    const ivec odd = dot_of_shorts((ivec)((bits)a >> 8), (ivec)((shorts)b >> 8));
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(even + odd));
    return sum;
}
INLINE vec add_quads(vec sum, vec a, vec b) {
#if defined(__AVX512F__)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif __GNUC__ >= 11 || __clang_major__ >= 12  // older assemblers know only the AVX-512 form
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
    sum = add_split_quads(sum, a, b);
#endif
    return sum;
}
#endif

INLINE uint16_t to_bfloat16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties to even
}

// A vector in float64, in which no sum of floats overflows or loses their digits.
typedef float floats __attribute__((vector_size(2 * LANES)));
typedef double doubles __attribute__((vector_size(4 * LANES)));
typedef union { vec whole; struct { floats low, high; }; } Halves;
typedef struct { doubles low, high; } Wide;

INLINE Wide in_float64(vec v) {
    Halves halves = {v};
#if defined(__AVX512F__)  // gcc would convert each half in two pieces
    return (Wide){_mm512_cvtps_pd(halves.low), _mm512_cvtps_pd(halves.high)};
#elif defined(__AVX2__)
    return (Wide){_mm256_cvtps_pd(halves.low), _mm256_cvtps_pd(halves.high)};
#else
    return (Wide){__builtin_convertvector(halves.low, doubles), __builtin_convertvector(halves.high, doubles)};
#endif
}

// A perfect shuffle, done log2(LANES) times, is a transposition.
INLINE void transpose(vec rows[LANES]) {
    UNROLLED for (int done = 0; done < __builtin_ctz(LANES); done++) {
        vec mixed[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = INTERLEAVE(rows[i], rows[i + LANES / 2], LOW_HALVES);
            mixed[2 * i + 1] = INTERLEAVE(rows[i], rows[i + LANES / 2], HIGH_HALVES);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
}

// Of LANES / 2 rows, with as many doubles each.
INLINE void transpose_doubles(vec rows[LANES / 2]) {
    UNROLLED for (int done = 1; done < __builtin_ctz(LANES); done++) {
        vec mixed[LANES / 2];
        UNROLLED for (int i = 0; i < LANES / 4; i++) {
            mixed[2 * i] = INTERLEAVE(rows[i], rows[i + LANES / 4], LOW_PAIRS);
            mixed[2 * i + 1] = INTERLEAVE(rows[i], rows[i + LANES / 4], HIGH_PAIRS);
        }
        UNROLLED for (int i = 0; i < LANES / 2; i++) rows[i] = mixed[i];
    }
}

INLINE float sum_of_lanes(vec v) {
    UNROLLED for (int done = 0; done < __builtin_ctz(LANES); done++)
        v = INTERLEAVE(v, v, LOW_HALVES) + INTERLEAVE(v, v, HIGH_HALVES);
    return v[0];
}

// One turn of a busy wait.
INLINE void spin(void) {
#if defined(__aarch64__)
    __asm__ volatile("isb");  // `yield` takes no time on most cores
#else
    _mm_pause();
#endif
}
