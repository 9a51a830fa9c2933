/* Makes a run wait for its pre-emption, so that the signal comes at the same step on any machine.
 *
 * The linker sends the trainer's calls of caught_signal here. If the working folder has a file named `hold`, rank 0
 * renames it to `held` a few steps into the run, and sleeps until a signal has really come. */
#include "base/launcher.h"
#include "base/monitor.h"

#include <stdio.h>

enum { CALLS_BEFORE_HOLDING = 3, PAUSE = 20 /* milliseconds */ };

int __real_caught_signal(void);

int __wrap_caught_signal(void) {
    static int calls;
    calls++;
    if (calls == CALLS_BEFORE_HOLDING && tk_launched().rank == 0 && rename("hold", "held") == 0) {
        while (!__real_caught_signal()) tki_pause(PAUSE);
    }
    return __real_caught_signal();
}
