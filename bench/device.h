/* The choice of a backend. It has a file of its own because gpu.h brings the joined header, which clashes with the
 * modules that a linter reads through internals.h. */
#pragma once

enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA };

/* NULL for the CPU. Exits if a GPU is asked for and the one with that number cannot be used. */
const struct tk_backend *choose_backend(int device, int gpu);
