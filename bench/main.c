/* Times the kernels of the op table on any backend, and prints a table or JSON.
 * options.c reads the flags, measure.c times one row of tests/ops/table.c, and this file prints the results. */
#include "apps/cli/flags.h"
#include "measure.h"

#include <stdio.h>

static const char *const precisions[] = {[TK_F32] = "fp32", [TK_BF16] = "bf16", [TK_F16] = "fp16"};
static const char *const activations[] = {
    [TK_GELU_TANH] = "gelu", [TK_RELU] = "relu",       [TK_RELU2] = "relu2",
    [TK_SILU] = "silu",      [TK_GELU] = "gelu_exact", [TK_GELU_SIGMOID] = "gelu_sigmoid"};

enum { KERNEL_AND_SHAPE_COLUMNS = 53 };

static const char *size_flags_of(const op_row *row) {
    if (strchr(row->sizes, 'a')) return "--samples --length --heads --kv_heads --head_size --window";
    if (strchr(row->sizes, 'k')) return "--m --n --k";
    return "--m --n";
}

static void print_list(const options *o) {
    for (const op_row *row = o->rows; row < o->rows + o->row_count; row++) {
        printf("%-27s%s", row->name, size_flags_of(row));
        if (row->variant) printf("; --variant 1: %s", row->variant);
        printf("\n");
    }
}

static void print_heading(const tk_context *tk, const options *o, tk_ceilings ceilings) {
    printf("%s, %s%s.", tk_device_name(tk), precisions[o->op.type],
           o->context.backend && o->context.tf32 ? " with TF32" : "");
    if (o->ceilings)
        printf(" Measured ceilings: %.1f GB/s, %.4g TFLOP/s.", ceilings.bytes_per_second / 1e9,
               ceilings.flops_per_second / 1e12);
    printf("\n\n%-27s%-26s%11s%8s%10s%7s%10s%7s\n", "kernel", "shape", "median us", "spread", "GB/s", "share",
           "TFLOP/s", "share");
}

/* Two columns: the rate, and its share of the ceiling. One that is not known is a dash. */
static void print_rate(double rate, double unit, double ceiling) {
    if (rate <= 0) {
        printf("%10s%7s", "-", "-");
    } else if (ceiling <= 0) {
        printf("%10.4g%7s", rate / unit, "-");
    } else {
        printf("%10.4g%6.0f%%", rate / unit, 100 * rate / ceiling);
    }
}

/* Prints the sizes that the kernel has, and returns the number of characters. */
static int print_shape(op_shape s) {
    const long long sizes[] = {s.m, s.n, s.k, s.samples, s.length, s.heads, s.head_size};
    const char *separator = "";
    int width = 0;
    for (int i = 0; i < TKI_COUNT(sizes); i++) {
        if (sizes[i] == 0) continue;
        width += printf("%s%lld", separator, sizes[i]);
        separator = " x ";
    }
    if (s.kv_heads != s.heads) width += printf(", kv %lld", (long long)s.kv_heads);
    if (s.window) width += printf(", window %lld", (long long)s.window);
    return width;
}

static void print_row(const op_row *row, measurement m, tk_ceilings ceilings) {
    int width = printf("%-27s", row->name);
    width += print_shape(m.shape);
    const int padding = (int)tki_max(0, KERNEL_AND_SHAPE_COLUMNS - width);
    const double spread_percent = 100 * (m.seconds.most - m.seconds.least) / m.seconds.median;
    printf("%*s%11.2f%7.0f%%", padding, "", m.seconds.median * 1e6, spread_percent);
    print_rate((double)m.bytes / m.seconds.median, 1e9, ceilings.bytes_per_second);
    print_rate(m.flops / m.seconds.median, 1e12, ceilings.flops_per_second);
    printf("\n");
}

/* A member of the JSON object. One that is 0 is left out. */
static void print_count(const char *key, int64_t count) {
    if (count) printf(", \"%s\": %lld", key, (long long)count);
}

static void print_json_rate(const char *unit, const char *share, double rate, double ceiling) {
    printf(", \"%s\": %.6g", unit, rate);
    if (ceiling > 0) printf(", \"ceiling_%s\": %.6g, \"%s\": %.6g", unit, ceiling, share, rate / ceiling);
}

static void print_json(const tk_context *tk, const options *o, const op_row *row, measurement m, tk_ceilings ceilings) {
    const op_shape s = m.shape;
    printf("{\"kernel\": \"%s\", \"device\": \"%s\", \"precision\": \"%s\"", row->name, tk_device_name(tk),
           precisions[tk->precision]);
    print_count("m", s.m);
    print_count("n", s.n);
    print_count("k", s.k);
    print_count("samples", s.samples);
    print_count("length", s.length);
    print_count("window", s.window);
    print_count("heads", s.heads);
    print_count("kv_heads", s.kv_heads);
    print_count("head_size", s.head_size);
    if (o->op.activation) printf(", \"activation\": \"%s\"", activations[o->op.activation]);
    print_count("bias", o->op.bias);
    print_count("residual", o->op.residual);
    print_count("dropout", o->op.dropout);
    print_count("accumulate", o->op.accumulate);
    print_count("variant", o->op.variant);
    print_count("gap", o->op.gap);
    print_count("offset", o->op.offset);
    print_count("tf32", o->context.tf32);
    print_count("copies", m.copies);
    print_count("bytes", m.bytes);
    printf(", \"flops\": %.0f, \"median_us\": %.6g, \"least_us\": %.6g, \"most_us\": %.6g", m.flops,
           m.seconds.median * 1e6, m.seconds.least * 1e6, m.seconds.most * 1e6);
    print_json_rate("gb_per_s", "bytes_share", (double)m.bytes / m.seconds.median / 1e9,
                    ceilings.bytes_per_second / 1e9);
    print_json_rate("tflop_per_s", "flops_share", m.flops / m.seconds.median / 1e12, ceilings.flops_per_second / 1e12);
    printf("}\n");
}

int main(int argc, char **argv) {
    const options *o = read_options(argc, argv);
    if (o->list) {
        print_list(o);
        return 0;
    }
    tk_context *tk = tk_open(o->context);
    const tk_ceilings ceilings = o->ceilings ? tk_measure_ceilings(tk) : (tk_ceilings){0};
    for (const op_row *row = o->rows; row < o->rows + o->row_count && tk_ok(tk); row++) {
        /* A kernel that the device lacks is an error only if it was asked for by name. */
        const bool lacking = tk->device->lacks_fp8 && strcmp(row->name, "matmul_fp8") == 0;
        if (lacking && o->row_count > 1) continue;
        const measurement m = measure(tk, o, row);
        if (!tk_ok(tk)) break;
        if (o->json) {
            print_json(tk, o, row, m, ceilings);
        } else {
            if (row == o->rows) print_heading(tk, o, ceilings);
            print_row(row, m, ceilings);
        }
        if (fflush(stdout) != 0) tk_fail(tk, "cannot write to standard output");
    }
    if (!tk_ok(tk)) print_error("%s", tk_error(tk));
    return tk_close(tk);
}
