/* The heart of Muon: bringing the singular values of a matrix near 1, with nothing but products. */
#pragma once
#include "ops/product.h"

/* Replaces the dense x[rows, columns], of fp32 or bf16, by its form after that many rounds of Newton-Schulz. */
TKI_API void tki_orthogonalize(tk_context *tk, tki_view x, int64_t rows, int64_t columns, int rounds);
