// The activation that ACTIVATION_* names. A NaN stays a NaN, as in torch.

INLINE vec splat(float value) { return value - (vec){0}; }

INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)(((ivec)yes & mask) | ((ivec)no & ~mask)); }

// The x86 instructions return their second operand if either is a NaN.
#if LANES == 16 && defined(__AVX512F__) && !defined(__clang__)
INLINE vec at_least(float low, vec v) { return __builtin_ia32_maxps512_mask(splat(low), v, v, -1, 4); }
INLINE vec at_most(float high, vec v) { return __builtin_ia32_minps512_mask(splat(high), v, v, -1, 4); }
#elif LANES == 8 && defined(__AVX__)
INLINE vec at_least(float low, vec v) { return __builtin_ia32_maxps256(splat(low), v); }
INLINE vec at_most(float high, vec v) { return __builtin_ia32_minps256(splat(high), v); }
#else
INLINE vec at_least(float low, vec v) { return choose(v < low, splat(low), v); }
INLINE vec at_most(float high, vec v) { return choose(v > high, splat(high), v); }
#endif

// For x <= 0. It is zero below -64, so that nothing made from it is a slow subnormal.
INLINE vec exp_of_negative(vec x) {
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    vec bounded = at_least(-64, x), shifted = bounded * 1.44269504f + rounder, twos = shifted - rounder;
    vec r = bounded - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
    vec series = 1 + r * (1 + r * (0.5f + r * (0.166665187f + r * (0.0416668503f
                 + r * (0.00836889865f + r * 0.00138992018f)))));
    typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
    return (vec)(((bits)series + ((bits)shifted << 23)) & (bits)(x >= -64));
}

INLINE vec minus_magnitude(vec v) { return (vec)((ivec)v | INT32_MIN); }

// v * sigmoid(x)
INLINE vec gated(vec v, vec x) {
    vec e = exp_of_negative(minus_magnitude(x));
    return choose(x < 0, v * e, v) / (1 + e);
}

INLINE vec activate(vec v) {
#if defined(ACTIVATION_RELU)
    return at_least(0, v);
#elif defined(ACTIVATION_RELU6)
    return at_most(6, at_least(0, v));
#elif defined(ACTIVATION_HARDSWISH)
    return v * at_most(1, at_least(0, v * (1.0f / 6) + 0.5f));
#elif defined(ACTIVATION_SILU)
    return gated(v, v);
#elif defined(ACTIVATION_GELU_TANH)
    return gated(v, v * (1.59576912f + 0.0713548163f * v * v));
#elif defined(ACTIVATION_GELU)
    // The normal distribution's tail by Abramowitz and Stegun 26.2.17, good to 8e-8.
    vec t = 1 / (1 - 0.2316419f * minus_magnitude(v));
    vec tail = exp_of_negative(-0.5f * v * v) * t * (0.127414796f + t * (-0.142248368f
               + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f))));
    return v * choose(v < 0, tail, 1 - tail);
#else
    return v;
#endif
}
