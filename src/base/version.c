/* See version.h. This is not part of api.h, since the CUDA header shares that module and would define it again. */
#include "base/version.h"

const char *tk_version(void) { return TK_VERSION; }
