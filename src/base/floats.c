#include "base/floats.h"

#define TKI_DOUBLE_EXPONENT 0x7FF0000000000000ULL

static uint64_t tki_opaque_bits(double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    volatile uint64_t opaque = bits;
    return opaque;
}

bool tki_is_finite(double x) { return (tki_opaque_bits(x) & TKI_DOUBLE_EXPONENT) != TKI_DOUBLE_EXPONENT; }
bool tki_is_infinity(double x) { return tki_opaque_bits(x) == TKI_DOUBLE_EXPONENT; }

double tki_nan(void) {
    volatile uint32_t opaque = 0x7FC00000U;
    return tki_float_of(opaque);
}

uint16_t tki_bf16_from(float x) {
    uint32_t bits = tki_bits_of(x);
    if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7FFFU + (bits >> 16 & 1)) >> 16);
}

uint16_t tki_f16_from(float x) {
    uint32_t sign = tki_bits_of(x) >> 16 & 0x8000U, size = tki_bits_of(x) & 0x7FFFFFFFU;
    if (size > 0x7F800000U) return (uint16_t)(sign | 0x7E00U);
    if (size >= 0x477FF000U) return (uint16_t)(sign | 0x7C00U); /* 65520 and above round to infinity */
    if (size <= 0x33000000U) return (uint16_t)sign;             /* 2^-25 and below round to zero */
    bool normal = size >= 0x38800000U;
    uint32_t digits = normal ? size - (112U << 23) : (size & 0x7FFFFFU) | 0x800000U;
    uint32_t dropped = normal ? 13 : 126 - (size >> 23);
    return (uint16_t)(sign | (digits + (1U << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped);
}

float tki_f16_to_float(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000U) << 16, size = half & 0x7FFFU;
    if (size >= 0x7C00U) return tki_float_of(sign | 0x7F800000U | size << 13);
    if (size >= 0x0400U) return tki_float_of(sign | ((size << 13) + (112U << 23)));
    return tki_float_of(sign | tki_bits_of((float)size / 16777216.0F));
}

uint8_t tki_fp8_from(float x, tk_type type) {
    const uint32_t dropped = type == TK_E4M3 ? 20 : 21, rebias = type == TK_E4M3 ? 120 : 112;
    const uint32_t sign = tki_bits_of(x) >> 24 & 0x80U, top = tki_bits_of(tki_fp8_largest(type));
    uint32_t size = tki_bits_of(x) & 0x7FFFFFFFU, shift = dropped;
    if (size > 0x7F800000U) return 0x7F;
    size = size < top ? size : top;
    if (size >> 23 > rebias) {
        size -= rebias << 23;
    } else { /* subnormal */
        shift = (uint32_t)tki_min(dropped + 1 + rebias - (size >> 23), 31), size = (size & 0x7FFFFFU) | 0x800000U;
    }
    return (uint8_t)(sign | (size + (1U << (shift - 1)) - 1 + (size >> shift & 1)) >> shift);
}

/* E5M2 is the high byte of fp16. E4M3 has one exponent bit less, and no infinity. */
static float tki_fp8_to_float(uint32_t byte, tk_type type) {
    if (type == TK_E5M2 || (byte & 0x7FU) == 0x7FU) return tki_f16_to_float((uint16_t)(byte << 8));
    return 256 * tki_f16_to_float((uint16_t)((byte & 0x80U) << 8 | (byte & 0x7FU) << 7));
}

void tki_widen(float *to, const void *from, tk_type type, int64_t count) {
    if (type == TK_F32) memcpy(to, from, (size_t)count * sizeof *to);
    for (int64_t i = 0; tki_is_fp8(type) && i < count; i++) to[i] = tki_fp8_to_float(((const uint8_t *)from)[i], type);
    for (int64_t i = 0; tki_type_size(type) == 2 && i < count; i++) {
        uint16_t narrow;
        memcpy(&narrow, (const char *)from + 2 * i, sizeof narrow);
        to[i] = type == TK_BF16 ? tki_float_of((uint32_t)narrow << 16) : tki_f16_to_float(narrow);
    }
}

void tki_narrow(void *to, tk_type type, const float *from, int64_t count) {
    if (type == TK_F32) memcpy(to, from, (size_t)count * sizeof *from);
    for (int64_t i = 0; tki_is_fp8(type) && i < count; i++) ((uint8_t *)to)[i] = tki_fp8_from(from[i], type);
    for (int64_t i = 0; tki_type_size(type) == 2 && i < count; i++) {
        uint16_t narrow = type == TK_BF16 ? tki_bf16_from(from[i]) : tki_f16_from(from[i]);
        memcpy((char *)to + 2 * i, &narrow, sizeof narrow);
    }
}

void tki_weights_split(tki_weights to, const float *from, int64_t count) {
    if (to.type == TK_F16) tki_narrow(to.master, TK_F32, from, count);
    if (to.type != TK_BF16) tki_narrow(to.data, to.type, from, count);
    for (int64_t i = 0; to.type == TK_BF16 && i < count; i++) {
        ((uint16_t *)to.data)[i] = (uint16_t)((tki_bits_of(from[i]) + 0x8000U) >> 16);
        ((uint16_t *)to.master)[i] = (uint16_t)tki_bits_of(from[i]);
    }
}

void tki_weights_join(float *to, tki_weights from, int64_t count) {
    if (from.type != TK_BF16) tki_widen(to, from.master ? from.master : from.data, TK_F32, count);
    for (int64_t i = 0; from.type == TK_BF16 && i < count; i++) {
        uint32_t high = ((const uint16_t *)from.data)[i], remainder = ((const uint16_t *)from.master)[i];
        to[i] = tki_float_of((high << 16) + ((remainder ^ 0x8000U) - 0x8000U));
    }
}
