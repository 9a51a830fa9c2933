/* The bytes that each kernel reads and writes, if it touches each operand once. Products and attention, which their
 * arithmetic bounds, count only the passes that a GPU has to run after them. Workspaces and numbers that there are only
 * a few of for each row are left out. */
#pragma once
#include "device/kernels.h"

#define TKI_TRAFFIC_DECLARATION(name, type) TKI_API int64_t tki_##name##_traffic(const type *args);
TKI_KERNELS(TKI_TRAFFIC_DECLARATION)
