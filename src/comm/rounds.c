/* One rank's part in the rounds that rounds.h describes. The team matches the exchanges, and opens and ends a round. */
#include "comm/rounds.h"

/* A batch may take several rounds: a send can be launched while the receive beside it still lacks its peer. */
static void tki_start_in_rounds(tki_comm *comm) {
    tki_channel *host = &comm->host;
    const tki_env *env = host->device->env;
    const double deadline = tki_seconds() + host->timeout;
    host->transport->start(host, comm->posted, comm->count, comm->started);

    int64_t remaining = comm->count;
    while (remaining > 0 && !env->failed) {
        tk_exchange *matched = comm->posted; /* The team has its own copy of the batch by now. */
        const int64_t count = tki_team_begin_round(comm, matched, deadline);
        if (count > 0 && !env->failed) comm->channel.transport->start(&comm->channel, matched, count, comm->started);
        tki_team_end_round(comm);
        remaining -= count;
    }
}

void tki_use_rounds(tki_comm *comm, tki_channel *team, int color) {
    comm->host = *team;
    comm->host.state = NULL;
    comm->host.rank = comm->channel.rank;
    comm->host.size = comm->channel.size;
    team->transport->split(team, &comm->host, color);
    comm->start_in_rounds = tki_start_in_rounds;
}
