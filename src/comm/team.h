/* The transport among ranks that are threads of one process. A team is what those threads share. */
#pragma once
#include "comm/comm.h"

typedef struct tki_team tki_team;

/* The team outlives its channels. Its allocator is called from all of their threads. */
TKI_API tki_team *tki_team_new(tki_env *env, int size);
TKI_API void tki_team_free(tki_env *env, tki_team *team);
/* Opens the world's channel, whose device, rank, size and timeout are set. */
TKI_API void tki_team_join(tki_team *team, tki_channel *world);
/* Fails every exchange of the team from now on, and returns once none touches memory any more. */
TKI_API void tki_team_abort(tki_team *team, int rank, const char *message);
/* Whether it is an open channel of a team. */
TKI_API bool tki_is_team_channel(const tki_channel *channel);

/* The rest is for rounds.h. There the team only matches the exchanges that its channels start, and moves no data. */

/* Waits until every rank is here or has ended, and some group has exchanges that all of their peers have started. If
 * that is this communicator's group, it writes this rank's such exchanges to `matched`. Returns their number. */
TKI_API int64_t tki_team_begin_round(tki_comm *comm, tk_exchange *matched, double deadline);
/* Waits until all ranks that began the round have ended it. */
TKI_API void tki_team_end_round(tki_comm *comm);
/* Says that this rank will take part in no more rounds, and waits until all ranks have said so. */
TKI_API void tki_team_leave_rounds(tki_channel *world);
