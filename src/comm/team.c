/* The ranks share memory, so nothing is sent. The matching exchanges of a group form a rendezvous, in which each rank
 * has a slot for its buffers. Once all have arrived, the work is divided into tasks, and any rank that waits for the
 * rendezvous takes some, and copies or sums straight between the ranks' buffers. Sums go in the ranks' order, so the
 * result does not depend on who does a task.
 *
 * One monitor guards the whole team, and is released only to wait or to do a task. Since the team sees every wait, it
 * reports a deadlock at once, without waiting for the timeout. */
#include "comm/team.h"

#include "base/monitor.h"
#include "base/system.h"

enum { TKI_TEAM_TASK = 1 << 15 }; /* the elements of a row that one task covers */
enum { TKI_NOBODY = -1 };         /* in place of a rank or a slot */
enum { TKI_SENDER_SLOT = 0, TKI_RECEIVER_SLOT = 1, TKI_PAIR_SLOTS = 2 };
enum { TKI_NOT_ARRIVED = 0, TKI_HAS_LEFT = -1 }; /* in place of a ticket */
enum { TKI_WORLD_GROUP_ID = 0 };

#define TKI_TEAM_POLL_SECONDS 0.01 /* between a waiting thread's looks at its device's transport */

/* A collective, with a slot for each rank of its group, or a send and its receive. */
typedef struct tki_rendezvous {
    struct tki_rendezvous *next;
    int64_t group_id;
    int sender, receiver; /* TKI_NOBODY for a collective */
    int size;             /* the number of slots */
    int arrived;          /* ranks that have filled their slot */
    int left;             /* ranks that have seen the end; the last one frees the rendezvous */
    int64_t tasks;
    int64_t claimed, done; /* tasks */
    tk_exchange *slots;
    int64_t *tickets; /* of each slot's batch, or TKI_NOT_ARRIVED or TKI_HAS_LEFT */
} tki_rendezvous;

struct tki_team {
    tki_monitor monitor;
    tki_env env; /* its error is the team's */
    tki_recycler records;
    tki_rendezvous *pending; /* a list, oldest first */
    const char *alarm;       /* atomic: NULL, or the team's error, for those who do not hold the monitor */
    int size;
    int working;     /* threads that are in a task */
    int idle;        /* threads that have begun to wait since the last change */
    int ended;       /* ranks that have closed their world, or have left the rounds */
    int last_ended;  /* the latest of those */
    int64_t changes; /* counts the events that may let a waiting thread go on */

    /* A round begins and ends with a barrier. */
    int at_barrier;         /* threads that wait at the next one */
    int64_t barriers;       /* counts those that have been passed */
    int64_t round_group_id; /* of the group that launches in this round */
};

/* The state of a channel. */
typedef struct tki_team_member {
    tki_team *team;
    int64_t group_id; /* the same for the ranks of one channel, and for no others */
    int64_t splits;   /* how often this channel has been split */
    bool ended;       /* in the world's channel: the team counts this rank as ended */
} tki_team_member;

static tki_team_member *tki_team_member_of(const tki_channel *channel) { return (tki_team_member *)channel->state; }

/* ---- The team ---- */

/* Wakes all waiting threads. The team's first error calls it too. */
static void tki_team_changed(void *listener) {
    tki_team *team = (tki_team *)listener;
    const char *alarm = team->env.failed ? team->env.message : NULL;
    __atomic_store_n(&team->alarm, alarm, __ATOMIC_RELEASE);
    team->changes++;
    team->idle = 0;
    tki_notify(&team->monitor);
}

tki_team *tki_team_new(tki_env *env, int size) {
    tki_team *team = (tki_team *)tki_alloc(env, 1, sizeof *team, "the ranks' threads");
    if (!team) return NULL;
    tki_monitor_open(&team->monitor);
    tki_env_init(&team->env, env->allocator);
    team->env.on_failure = tki_team_changed;
    team->env.listener = team;
    team->size = size;
    return team;
}

void tki_team_free(tki_env *env, tki_team *team) {
    if (!team) return;
    tki_recycler_close(&team->env, &team->records);
    tki_monitor_close(&team->monitor);
    tki_free(env, team);
}

void tki_team_abort(tki_team *team, int rank, const char *message) {
    tki_lock(&team->monitor);
    tki_fail_as(&team->env, TK_ERROR_RANKS, "rank %d failed: %s", rank, message);
    while (team->working) tki_monitor_wait(&team->monitor, tki_seconds() + 1);
    tki_unlock(&team->monitor);
}

/* Unlocks, and makes the team's error this rank's own. That has to come second, since a rank's first error aborts its
 * channel, which locks again. It is safe because the error's text never changes. */
static void tki_team_unlock(tki_channel *channel, tki_team *team) {
    const bool failed = team->env.failed;
    tki_unlock(&team->monitor);
    if (failed) tki_adopt_error(channel->device->env, &team->env);
}

/* ---- Starting exchanges ---- */

/* This rank's slot in a rendezvous, or TKI_NOBODY if it has no part in it. */
static int tki_rendezvous_slot(const tki_rendezvous *rendezvous, const tki_channel *channel) {
    if (rendezvous->group_id != tki_team_member_of(channel)->group_id) return TKI_NOBODY;
    if (rendezvous->sender == TKI_NOBODY) return channel->rank;
    if (rendezvous->sender == channel->rank) return TKI_SENDER_SLOT;
    if (rendezvous->receiver == channel->rank) return TKI_RECEIVER_SLOT;
    return TKI_NOBODY;
}

/* One record holds the rendezvous, its slots and its tickets. */
static tki_rendezvous *tki_rendezvous_new(tki_team *team, int size) {
    const size_t bytes = sizeof(tki_rendezvous) + (size_t)size * (sizeof(tk_exchange) + sizeof(int64_t));
    tki_rendezvous *rendezvous = (tki_rendezvous *)tki_recycler_take(&team->env, &team->records, (int64_t)bytes);
    if (!rendezvous) return NULL;
    rendezvous->size = size;
    rendezvous->slots = (tk_exchange *)(rendezvous + 1);
    rendezvous->tickets = (int64_t *)(rendezvous->slots + size);
    return rendezvous;
}

/* The oldest rendezvous that still lacks this rank's exchange, or else a new one. It is NULL on failure. */
static tki_rendezvous *tki_rendezvous_for(tki_team *team, const tki_channel *channel, const tk_exchange *exchange) {
    int sender = TKI_NOBODY;
    int receiver = TKI_NOBODY;
    if (exchange->kind == TK_SEND) {
        sender = channel->rank;
        receiver = exchange->peer;
    } else if (exchange->kind == TK_RECEIVE) {
        sender = exchange->peer;
        receiver = channel->rank;
    }

    tki_rendezvous **link = &team->pending;
    for (; *link; link = &(*link)->next) {
        tki_rendezvous *candidate = *link;
        if (candidate->sender != sender || candidate->receiver != receiver) continue;
        const int slot = tki_rendezvous_slot(candidate, channel);
        if (slot != TKI_NOBODY && candidate->tickets[slot] == TKI_NOT_ARRIVED) return candidate;
    }

    tki_rendezvous *rendezvous = tki_rendezvous_new(team, sender == TKI_NOBODY ? channel->size : (int)TKI_PAIR_SLOTS);
    if (!rendezvous) return NULL;
    rendezvous->group_id = tki_team_member_of(channel)->group_id;
    rendezvous->sender = sender;
    rendezvous->receiver = receiver;
    rendezvous->tasks = tki_ceil_div(exchange->count, TKI_TEAM_TASK);
    *link = rendezvous;
    return rendezvous;
}

static bool tki_exchanges_match(const tk_exchange *a, const tk_exchange *b) {
    if (a->count != b->count || a->type != b->type) return false;
    if (tki_is_point_to_point(a->kind)) return true;
    return a->kind == b->kind && (a->kind != TK_BROADCAST || a->peer == b->peer);
}

static void tki_rendezvous_check(tki_team *team, const tki_rendezvous *rendezvous) {
    static const char *const kinds[] = {"all-reduce", "reduce-scatter", "all-gather", "broadcast",
                                        "all-to-all", "send",           "receive"};
    static const char *const types[] = {"fp32", "bf16", "fp16", "int32"};
    const tk_exchange *a = &rendezvous->slots[0];
    for (int slot = 1; slot < rendezvous->size; slot++) {
        const tk_exchange *b = &rendezvous->slots[slot];
        if (tki_exchanges_match(a, b)) continue;
        tki_fail_as(&team->env, TK_ERROR_RANKS,
                    "the ranks disagree on an exchange: %s of %lld %s (peer %d), and %s of %lld %s (peer %d)",
                    kinds[a->kind], (long long)a->count, types[a->type], a->peer, kinds[b->kind], (long long)b->count,
                    types[b->type], b->peer);
    }
}

static void tki_team_start(tki_channel *channel, const tk_exchange *batch, int64_t count, int64_t ticket) {
    tki_team *team = tki_team_member_of(channel)->team;
    tki_lock(&team->monitor);
    for (int64_t i = 0; i < count; i++) {
        tki_rendezvous *rendezvous = tki_rendezvous_for(team, channel, &batch[i]);
        if (!rendezvous) break;
        const int slot = tki_rendezvous_slot(rendezvous, channel);
        rendezvous->slots[slot] = batch[i];
        rendezvous->tickets[slot] = ticket;
        rendezvous->arrived++;
        if (rendezvous->arrived == rendezvous->size) {
            tki_rendezvous_check(team, rendezvous);
            tki_team_changed(team);
        }
    }
    tki_team_unlock(channel, team);
}

/* ---- Doing the work ---- */

/* The part of a rendezvous that one task covers: the same run of elements in every row of every rank. */
typedef struct tki_team_task {
    int64_t first, count; /* in elements */
    int64_t row_count;    /* the elements of a whole row */
    int64_t element_size;
} tki_team_task;

static int64_t tki_team_task_offset(const tki_team_task *task, int row) {
    return (row * task->row_count + task->first) * task->element_size;
}

/* Copies the task's part of a row. An exchange in place has it there already. */
static void tki_team_copy(const tki_team_task *task, void *to, int to_row, const void *from, int from_row) {
    char *target = (char *)to + tki_team_task_offset(task, to_row);
    const char *source = (const char *)from + tki_team_task_offset(task, from_row);
    if (source != target) memcpy(target, source, (size_t)(task->count * task->element_size));
}

/* Sums the task's part of one row of every rank's input. */
static void tki_team_sum(const tki_team_task *task, void *to, const tki_rendezvous *rendezvous, int row) {
    char *target = (char *)to + tki_team_task_offset(task, 0);
    tki_sum_terms(target, rendezvous->slots, rendezvous->size, row * task->row_count + task->first, task->count);
}

static void tki_rendezvous_run_task(const tki_rendezvous *rendezvous, int64_t number) {
    const tk_exchange *slots = rendezvous->slots;
    const int ranks = rendezvous->size;
    tki_team_task task;
    task.row_count = slots[0].count;
    task.element_size = tki_type_size(slots[0].type);
    task.first = number * TKI_TEAM_TASK;
    task.count = tki_min(TKI_TEAM_TASK, task.row_count - task.first);
    switch (slots[0].kind) {
    case TK_ALL_REDUCE:
        tki_team_sum(&task, slots[0].to, rendezvous, 0);
        for (int r = 1; r < ranks; r++) tki_team_copy(&task, slots[r].to, 0, slots[0].to, 0);
        break;
    case TK_REDUCE_SCATTER:
        for (int r = 0; r < ranks; r++) tki_team_sum(&task, slots[r].to, rendezvous, r);
        break;
    case TK_ALL_GATHER:
        for (int r = 0; r < ranks; r++)
            for (int i = 0; i < ranks; i++) tki_team_copy(&task, slots[r].to, i, slots[i].from, 0);
        break;
    case TK_BROADCAST:
        for (int r = 0; r < ranks; r++) tki_team_copy(&task, slots[r].to, 0, slots[slots[0].peer].from, 0);
        break;
    case TK_ALL_TO_ALL:
        for (int r = 0; r < ranks; r++)
            for (int i = 0; i < ranks; i++) tki_team_copy(&task, slots[r].to, i, slots[i].from, r);
        break;
    case TK_SEND:
    case TK_RECEIVE: tki_team_copy(&task, slots[TKI_RECEIVER_SLOT].to, 0, slots[TKI_SENDER_SLOT].from, 0); break;
    }
}

/* ---- Waiting ---- */

/* Waits for a change, and returns whether there was one. If every other rank waits too, none can come. */
static bool tki_team_idle(tki_team *team, double deadline) {
    const int64_t changes = team->changes;
    team->idle++;
    const bool deadlock = team->idle + team->ended == team->size;
    if (deadlock && team->ended) {
        tki_fail_as(&team->env, TK_ERROR_RANKS, "rank %d has ended, but others wait for it", team->last_ended);
    } else if (deadlock) {
        tki_fail_as(&team->env, TK_ERROR_RANKS, "the ranks wait for each other in different exchanges");
    }
    while (team->changes == changes && tki_seconds() < deadline) tki_monitor_wait(&team->monitor, deadline);
    if (team->changes == changes) team->idle--;
    return team->changes != changes;
}

/* Does the next task, with the monitor released. */
static void tki_rendezvous_take_task(tki_team *team, tki_rendezvous *rendezvous) {
    const int64_t task = rendezvous->claimed++;
    team->working++;
    tki_unlock(&team->monitor);
    tki_rendezvous_run_task(rendezvous, task);
    tki_lock(&team->monitor);
    team->working--;
    rendezvous->done++;
    /* After an error, tki_team_abort is waiting for the tasks to end. */
    if (rendezvous->done == rendezvous->tasks || team->env.failed) tki_team_changed(team);
}

/* Works and waits until the rendezvous is done or the team has failed. Returns false if the time ran out. */
static bool tki_rendezvous_finish(tki_team *team, tki_rendezvous *rendezvous, double deadline) {
    while (!team->env.failed && rendezvous->done < rendezvous->tasks) {
        if (rendezvous->arrived == rendezvous->size && rendezvous->claimed < rendezvous->tasks) {
            tki_rendezvous_take_task(team, rendezvous);
            continue;
        }
        if (!tki_team_idle(team, deadline)) return false;
        /* Changes among other ranks must not put the timeout off. */
        if (rendezvous->arrived < rendezvous->size && tki_seconds() >= deadline) return false;
    }
    return true;
}

static void tki_rendezvous_leave(tki_team *team, tki_rendezvous *rendezvous, int slot) {
    rendezvous->tickets[slot] = TKI_HAS_LEFT;
    rendezvous->left++;
    if (rendezvous->left < rendezvous->size) return;
    tki_rendezvous **link = &team->pending;
    while (*link != rendezvous) link = &(*link)->next;
    *link = rendezvous->next;
    tki_recycler_give(&team->records, rendezvous);
}

/* Whether a slot holds an exchange of a batch up to that ticket. */
static bool tki_rendezvous_is_due(const tki_rendezvous *rendezvous, int slot, int64_t ticket) {
    if (slot == TKI_NOBODY) return false;
    const int64_t own = rendezvous->tickets[slot];
    return own != TKI_NOT_ARRIVED && own != TKI_HAS_LEFT && own <= ticket;
}

static void tki_team_wait(tki_channel *channel, int64_t ticket) {
    tki_team *team = tki_team_member_of(channel)->team;
    bool in_time = true;
    tki_lock(&team->monitor);
    tki_rendezvous *rendezvous = team->pending;
    while (rendezvous) {
        const int slot = tki_rendezvous_slot(rendezvous, channel);
        const bool due = tki_rendezvous_is_due(rendezvous, slot, ticket);
        if (due) in_time = tki_rendezvous_finish(team, rendezvous, tki_seconds() + channel->timeout);
        if (!in_time || team->env.failed) break;
        tki_rendezvous *next = rendezvous->next; /* read only now, since the list changes during a wait */
        if (due) tki_rendezvous_leave(team, rendezvous, slot);
        rendezvous = next;
    }
    tki_team_unlock(channel, team);
    if (!in_time) tki_fail_to_wait(channel);
}

/* Counts the rank as ended, once. The caller holds the monitor. */
static void tki_team_end_rank(const tki_channel *world) {
    tki_team_member *member = tki_team_member_of(world);
    if (member->ended) return;
    member->ended = true;
    member->team->ended++;
    member->team->last_ended = world->rank;
    tki_team_changed(member->team);
}

/* ---- Rounds ---- */

/* Gives the next round to the group of the oldest rendezvous that all have arrived at. Returns whether there is one. */
static bool tki_team_choose_group(tki_team *team) {
    for (const tki_rendezvous *rendezvous = team->pending; rendezvous; rendezvous = rendezvous->next) {
        if (rendezvous->arrived < rendezvous->size) continue;
        team->round_group_id = rendezvous->group_id;
        return true;
    }
    return false;
}

/* Waits until all ranks that have not ended are here, or the team has failed. Returns false if the time ran out. If
 * they are to begin a round but have nothing to launch, they all become idle, which is reported as a deadlock. */
static bool tki_team_barrier(tki_comm *comm, bool begins_round, double deadline) {
    tki_team *team = tki_team_member_of(&comm->host)->team;
    const int64_t barriers = team->barriers;
    team->at_barrier++;
    while (!team->env.failed && team->barriers == barriers) {
        if (tki_seconds() >= deadline) return false;
        bool may_pass = team->at_barrier + team->ended == team->size;
        if (may_pass && begins_round) may_pass = tki_team_choose_group(team);
        if (may_pass) {
            team->at_barrier = 0;
            team->barriers++;
            tki_team_changed(team);
        } else if (!tki_team_idle(team, tki_seconds() + TKI_TEAM_POLL_SECONDS)) {
            /* A failure of this rank's earlier exchanges may be what keeps another rank away. */
            tki_unlock(&team->monitor);
            comm->channel.transport->poll(&comm->channel);
            tki_lock(&team->monitor);
        }
    }
    return true;
}

/* Takes this rank's exchanges out of the rendezvous that all have arrived at. All ranks find them in the same order. */
static int64_t tki_team_take_matched(tki_team *team, const tki_channel *channel, tk_exchange *matched) {
    int64_t count = 0;
    tki_rendezvous *next = NULL;
    for (tki_rendezvous *rendezvous = team->pending; rendezvous; rendezvous = next) {
        next = rendezvous->next;
        const int slot = tki_rendezvous_slot(rendezvous, channel);
        if (slot == TKI_NOBODY || rendezvous->arrived < rendezvous->size) continue;
        matched[count++] = rendezvous->slots[slot];
        tki_rendezvous_leave(team, rendezvous, slot);
    }
    return count;
}

int64_t tki_team_begin_round(tki_comm *comm, tk_exchange *matched, double deadline) {
    tki_channel *channel = &comm->host;
    const tki_team_member *member = tki_team_member_of(channel);
    tki_team *team = member->team;
    int64_t count = 0;
    tki_lock(&team->monitor);
    const bool in_time = tki_team_barrier(comm, true, deadline);
    if (in_time && !team->env.failed && team->round_group_id == member->group_id)
        count = tki_team_take_matched(team, channel, matched);
    tki_team_unlock(channel, team);
    if (!in_time) tki_fail_to_wait(channel);
    return count;
}

void tki_team_end_round(tki_comm *comm) {
    tki_channel *channel = &comm->host;
    tki_team *team = tki_team_member_of(channel)->team;
    tki_lock(&team->monitor);
    const bool in_time = tki_team_barrier(comm, false, tki_seconds() + channel->timeout);
    tki_team_unlock(channel, team);
    if (!in_time) tki_fail_to_wait(channel);
}

void tki_team_leave_rounds(tki_channel *world) {
    tki_team *team = tki_team_member_of(world)->team;
    const double deadline = tki_seconds() + world->timeout;
    tki_lock(&team->monitor);
    tki_team_end_rank(world);
    while (!team->env.failed && team->ended < team->size && tki_seconds() < deadline)
        tki_monitor_wait(&team->monitor, deadline);
    const bool all_have_left = team->ended == team->size;
    tki_team_unlock(world, team);
    if (!all_have_left) tki_fail_to_wait(world);
}

/* ---- Channels ---- */

/* Every rank splits in the same order, so the split's number and the color name a group without any exchange. */
static void tki_team_split(tki_channel *world, tki_channel *part, int color) {
    tki_team_member *whole = tki_team_member_of(world);
    tki_team_member *member = (tki_team_member *)tki_alloc(world->device->env, 1, sizeof *member, "a group of ranks");
    part->state = member;
    if (!member) return;
    whole->splits++;
    member->team = whole->team;
    member->group_id = whole->splits * world->size + color;
}

static void tki_team_poll(tki_channel *world) {
    tki_team *team = tki_team_member_of(world)->team;
    if (!__atomic_load_n(&team->alarm, __ATOMIC_RELAXED)) return;
    tki_lock(&team->monitor);
    tki_team_unlock(world, team);
}

static void tki_team_abort_world(tki_channel *world) {
    const tki_team_member *member = tki_team_member_of(world);
    if (member) tki_team_abort(member->team, world->rank, world->device->env->message);
}

static void tki_team_close(tki_channel *channel) {
    tki_team_member *member = tki_team_member_of(channel);
    if (member && member->group_id == TKI_WORLD_GROUP_ID) {
        tki_lock(&member->team->monitor);
        tki_team_end_rank(channel);
        tki_unlock(&member->team->monitor);
    }
    tki_free(channel->device->env, member);
}

static const tki_transport tki_team_transport = {
    /* name */ "threads",
    /* split */ tki_team_split,
    /* start */ tki_team_start,
    /* wait */ tki_team_wait,
    /* poll */ tki_team_poll,
    /* abort */ tki_team_abort_world,
    /* close */ tki_team_close,
    /* identify */ NULL,
    /* open */ NULL,
};

bool tki_is_team_channel(const tki_channel *channel) { return channel->transport == &tki_team_transport; }

void tki_team_join(tki_team *team, tki_channel *world) {
    tki_team_member *member = (tki_team_member *)tki_alloc(world->device->env, 1, sizeof *member, "a group of ranks");
    if (!member) return;
    member->team = team;
    member->group_id = TKI_WORLD_GROUP_ID;
    world->transport = &tki_team_transport;
    world->state = member;
    world->alarm = &team->alarm;
}
