/* The backend table: all that the rest of the kit knows of a device.
 *
 * A backend is a constant table of memory calls and kernels (kernels.h), and a device is a backend that has been
 * opened. Code above never asks which backend it runs on, and reads device memory only through `download`. */
#pragma once
#include "base/env.h"
#include "device/kernels.h"

/* BEGIN PUBLIC */
/* A kind of device to run on. */
typedef struct tk_backend tk_backend;
/* END PUBLIC */

/* Raise this with any change to what trainkit_cuda.cuh shares with trainkit.h, which is this module and all that it
 * includes. It keeps two headers of different ages from being used together. cuda/device.cuh names the number that
 * it needs, so raise that too. */
#define TKI_BACKEND_VERSION 11

enum { TKI_ALIGNMENT = 256 }; /* of every allocation, in bytes */

/* An open backend. */
typedef struct tki_device {
    const tk_backend *backend;
    tki_env *env;
    void *state;  /* the backend's own */
    void *stream; /* on which its work is queued, if it has one */
    bool broken;  /* it has failed in a way that cannot be cleared */
    char description[96];
    double flops;          /* of the products and the attention that ops have run */
    double calls, traffic; /* counted by the shape-only backend: see tk_work */
    bool lacks_fp8;
} tki_device;

typedef struct tki_device_options {
    int threads;       /* the number that was asked for, or 0 */
    int cores;         /* this rank's share of the machine, which is the default */
    const char *isa;   /* the CPU's instruction set, or NULL for the best */
    tk_type precision; /* the context's, which decides what is best */
    int ordinal;       /* which GPU */
    void *stream;      /* the caller's own, or NULL */
    bool tf32;
} tki_device_options;

typedef enum tki_move_direction { TKI_TO_DEVICE, TKI_TO_HOST, TKI_MOVE_DIRECTIONS } tki_move_direction;

/* Names a copy between pinned and device memory, in order to wait for it. All zero, it names none. */
typedef struct tki_move_ticket {
    tki_move_direction direction;
    int64_t number; /* among the copies in that direction, from 1 */
} tki_move_ticket;

/* For offloading: pinned host memory, and copies that overlap with the device's work. Every call of the backend accepts
 * pinned memory in place of the device's own, though it is slower. */
typedef struct tki_mover {
    void *(*pin)(tki_device *device, int64_t bytes, const char *what); /* zeroed memory, or NULL and an error */
    void (*unpin)(tki_device *device, void *memory);
    /* Starts a copy between pinned and device memory, and returns its ticket. The copy follows all earlier work, the
     * earlier copies in its direction, and every copy that has been waited for. It runs beside later work and beside
     * the other direction's copies. So wait for a copy before you touch its memory again, even with another copy. */
    tki_move_ticket (*move)(tki_device *device, tki_move_direction direction, void *to, const void *from,
                            int64_t bytes);
    /* Makes all later work wait for that copy, and for the earlier ones in its direction. */
    void (*wait)(tki_device *device, tki_move_ticket ticket);
} tki_mover;

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member */
#define TKI_KERNEL_ENTRY(name, type) void (*name)(tki_device * device, const type *args);

/* Calls take effect in order, but may return before they have. Only `download` and `lap` wait for the earlier ones. */
struct tk_backend {
    int version; /* TKI_BACKEND_VERSION */

    /* Sets the device's state and description, or the error. `close` is called even after an `open` that failed. */
    void (*open)(tki_device *device, tki_device_options options);
    void (*close)(tki_device *device);

    /* The bytes of free memory, or 0 if that is unknown. */
    int64_t (*available)(tki_device *device);
    /* Returns memory that is aligned to TKI_ALIGNMENT, or NULL and an error that names `what`. */
    void *(*allocate)(tki_device *device, int64_t bytes, const char *what);
    void (*release)(tki_device *device, void *memory);
    void (*zero)(tki_device *device, void *memory, int64_t bytes);
    /* Copies from the host, to the host, and within the device. */
    void (*upload)(tki_device *device, void *to, const void *from, int64_t bytes);
    void (*download)(tki_device *device, void *to, const void *from, int64_t bytes);
    void (*copy)(tki_device *device, void *to, const void *from, int64_t bytes);

    /* The seconds that have passed on the device since the previous call. */
    double (*lap)(tki_device *device);
    /* Optional. Measures the FLOP/s of the instruction that products of this type are made of, with no loads. */
    double (*peak)(tki_device *device, tk_type type);
    /* Optional. Opens a named range for a profiler, or closes the last one if the name is NULL. */
    void (*annotate)(tki_device *device, const char *name);
    /* How many devices this process sees, or 0 and an error. It needs no `open`.
     * NULL if the backend uses host memory. */
    int (*devices)(tki_device *device);
    /* Optional. A transport between ranks that can reach the device's memory. */
    const struct tki_transport *transport;
    /* NULL if the backend uses host memory. */
    const tki_mover *mover;

    TKI_KERNELS(TKI_KERNEL_ENTRY)
};

/* Defines tki_run_matmul(device, &args), and so on. Like the four calls below, they do nothing once an error is set, so
 * a caller may allocate its operands and run a kernel with no check in between. */
#define TKI_KERNEL_CALL(name, type)                                           \
    static inline void tki_run_##name(tki_device *device, const type *args) { \
        if (!device->env->failed) device->backend->name(device, args);        \
    }
TKI_KERNELS(TKI_KERNEL_CALL)

static inline void tki_zero(tki_device *device, void *memory, int64_t bytes) {
    if (!device->env->failed && bytes > 0) device->backend->zero(device, memory, bytes);
}

static inline void tki_upload(tki_device *device, void *to, const void *from, int64_t bytes) {
    if (!device->env->failed && bytes > 0) device->backend->upload(device, to, from, bytes);
}

static inline void tki_download(tki_device *device, void *to, const void *from, int64_t bytes) {
    if (!device->env->failed && bytes > 0) device->backend->download(device, to, from, bytes);
}

static inline void tki_copy_bytes(tki_device *device, void *to, const void *from, int64_t bytes) {
    if (!device->env->failed && bytes > 0) device->backend->copy(device, to, from, bytes);
}

/* Starts a copy to or from pinned memory, and returns a ticket to wait for it with. A backend with no such memory makes
 * an ordinary copy, which needs no wait. */
static inline tki_move_ticket tki_move(tki_device *device, tki_move_direction direction, void *to, const void *from,
                                       int64_t bytes) {
    if (device->backend->mover && !device->env->failed && bytes > 0)
        return device->backend->mover->move(device, direction, to, from, bytes);
    const tki_move_ticket none = {direction, 0};
    tki_copy_bytes(device, to, from, bytes);
    return none;
}

/* Makes the device's later work wait for that copy. */
static inline void tki_wait_for_move(tki_device *device, tki_move_ticket ticket) {
    if (ticket.number) device->backend->mover->wait(device, ticket);
}

static inline void tki_annotate(tki_device *device, const char *name) {
    if (device->backend->annotate) device->backend->annotate(device, name);
}
