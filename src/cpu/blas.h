/* Products through a BLAS, with TRAINKIT_CBLAS. */
#pragma once
#include "device/kernels.h"

/* Writes the product to its output, or adds it, with no other epilogue. Returns false if no BLAS takes it. */
TKI_API bool tki_blas_multiply(const tki_matmul_args *args);
