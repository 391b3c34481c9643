// Float functions without branches or calls, so that the compiler vectorizes the loops around them.
// Each is within a few units in the last place, and treats NaNs and infinities as libm does.
// The polynomials interpolate at Chebyshev's points.

#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define FMA __builtin_fmaf
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif

typedef union { float number; uint32_t bits; } Word;

INLINE float power_of_two(int32_t n) { return (Word){.bits = (uint32_t)(n + 127) << 23}.number; }

INLINE float native_exp(float x) {
    // Selected last, since arithmetic that underflows is very slow, and masked scores would all do so.
    int underflows = x < -104.f;
    x = underflows ? 0.f : x;
    x = x > 89.f ? 89.f : x;
    // x = n ln 2 + r. Adding 1.5 * 2^23 rounds, and leaves n in the low bits.
    float shifted = FMA(x, 1.44269504f, 0x1.8p23f), n = shifted - 0x1.8p23f;
    int32_t exponent = (int32_t)((Word){shifted}.bits - 0x4b400000u);
    float r = FMA(n, 2.12194440e-4f, FMA(n, -0.693359375f, x));
    float p = FMA(FMA(FMA(1.98910645e-4f, r, 1.39336492e-3f), r, 8.33331084e-3f), r, 4.16664649e-2f);
    p = FMA(FMA(FMA(FMA(p, r, 0.166666667f), r, 0.5f), r, 1.f), r, 1.f);
    float y = p * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1));
    return underflows ? 0.f : y;
}

INLINE float native_sigmoid(float x) {
    float small = native_exp(-__builtin_fabsf(x));
    return (x < 0 ? small : 1.f) / (1.f + small);
}

INLINE float native_tanh(float x) {
    float a = __builtin_fabsf(x);
    a = a > 10.f ? 10.f : a;
    float s = a * a, p = FMA(FMA(-5.84964391e-3f, s, 2.07513491e-2f), s, -5.37679835e-2f);
    float near = a * FMA(FMA(FMA(p, s, 0.133316796f), s, -0.333332828f), s, 1.f);
    float far = 1.f - 2.f / (native_exp(a + a) + 1.f);
    return __builtin_copysignf(a < 0.6f ? near : far, x);
}

INLINE float native_erf(float x) {
    float a = __builtin_fabsf(x);
    a = a > 4.f ? 4.f : a;
    float s = a * a, p = FMA(FMA(FMA(7.87587511e-5f, s, -8.0168643e-4f), s, 5.18908743e-3f), s, -2.6854212e-2f);
    float near = a * FMA(FMA(FMA(p, s, 0.112835947f), s, -0.376126267f), s, 1.12837917f);
    float t = a - 1.f, q = FMA(FMA(FMA(-1.32723618e-5f, t, 2.2403049e-4f), t, -1.80944884e-3f), t, 9.73253801e-3f);
    float log_of_rest = FMA(FMA(FMA(FMA(q, t, -4.13113347e-2f), t, -0.843204155f), t, -2.63895347f), t, -1.84960584f);
    float far = 1.f - native_exp(log_of_rest);
    return __builtin_copysignf(a < 1.f ? near : far, x);
}

INLINE float native_gelu(float x) { return 0.5f * x * (1.f + native_erf(x * 0.707106781f)); }

INLINE float native_tanh_gelu(float x) { return x * native_sigmoid(1.59576912f * x * FMA(0.044715f * x, x, 1.f)); }
