#include "client/errand.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "client/call.h"
#include "client/fork_guard.h"

#define FIRST_PAUSE (5 * MILLISECOND)
#define LONGEST_PAUSE (100 * MILLISECOND)
/* A timeout of 0 still gives the daemon this long to answer a question that it has. */
#define ANSWER_PATIENCE (250 * MILLISECOND)
#define LONGEST_TIMEOUT 1e9

static void restart_clock(struct errand *errand)
{
    double seconds =
        errand->given.timeout < LONGEST_TIMEOUT ? errand->given.timeout : LONGEST_TIMEOUT;
    errand->deadline = clock_steady() + (uint64_t)(seconds * (double)SECOND);
}

static bool prepare(struct errand *errand, int64_t step, const struct steprelay_eval *given)
{
    const struct steprelay *relay = errand->relay;
    struct steprelay_eval *own = &errand->given;
    *own = (struct steprelay_eval)STEPRELAY_EVAL_INIT;
    if (given && !sized_copy(own, sizeof *own, sizeof *own, given, given->size, "steprelay_eval",
                             &errand->error))
        return false;
    if (own->timeout == STEPRELAY_USUAL_TIMEOUT)
        own->timeout = relay->options.timeout;
    text_copy(errand->subject.stream, sizeof errand->subject.stream, relay->session.hello.stream);
    errand->subject.run = own->run ? own->run : steprelay_run(relay);
    errand->subject.step = step;
    return timeout_check(own->timeout, &errand->error) &&
           subject_check(&errand->subject, &errand->error);
}

struct errand *errand_begin(const struct steprelay *relay, int64_t step,
                            const struct steprelay_eval *given, const char *goal,
                            struct steprelay_error *error)
{
    struct errand *errand = calloc(1, sizeof *errand);
    if (!errand) {
        struct error cause;
        (void)failure_no_memory(&cause);
        error_publish(&cause, error);
        return NULL;
    }
    errand->relay = relay;
    errand->goal = goal;
    errand->link = CLOSED_LINK;
    errand->fork_generation = fork_generation();
    if (prepare(errand, step, given))
        return errand;
    errand_end(errand, false, error);
    return NULL;
}

bool errand_end(struct errand *errand, bool done, struct steprelay_error *error)
{
    if (!done)
        error_publish(&errand->error, error);
    bytes_free(&errand->message);
    free(errand);
    return done;
}

bool errand_read_metrics(struct errand *errand, struct metric_set *set)
{
    const struct steprelay_metric *metrics = errand->given.metrics;
    for (size_t i = 0; i < errand->given.metric_count; i++) {
        const char *name = metrics && metrics[i].name ? metrics[i].name : "";
        if (!metric_add(set, name, metrics ? metrics[i].value : 0, &errand->error))
            return false;
    }
    return true;
}

static bool time_out(struct errand *errand)
{
    return failure(&errand->error, ERROR_TIMEOUT, "timed out after %g s %s: %s",
                   errand->given.timeout, errand->goal,
                   errand->cause[0] ? errand->cause
                                    : "the daemon has not answered; see `steprelay status`");
}

/* Returns when the link has news, at `until`, or sooner. */
static bool sleep_until(struct errand *errand, uint64_t until)
{
    const struct steprelay_options *options = &errand->relay->options;
    uint64_t now = clock_steady();
    bool signalled =
        !link_wait(&errand->link, until > now ? min_u64(until - now, LONGEST_PAUSE) : 0);
    now = clock_steady();
    if (!options->interrupted || (!signalled && now < errand->next_interrupt_check))
        return true;
    errand->next_interrupt_check = now + LONGEST_PAUSE;
    bool interrupted = options->interrupted(options->interrupt_context);
    if (errand->fork_generation != fork_generation()) {
        errand->link.fd = -1; /* the fork has closed it */
        return failure(&errand->error, ERROR_SYSTEM, "the process forked while %s", errand->goal);
    }
    return !interrupted ||
           failure(&errand->error, ERROR_INTERRUPTED, "interrupted while %s", errand->goal);
}

static bool retry_because(struct errand *errand, const char *cause)
{
    text_copy(errand->cause, sizeof errand->cause, cause);
    errand->may_retry = true;
    return false;
}

static bool link_failed(struct errand *errand)
{
    if (errand->error.kind != ERROR_SYSTEM)
        return false;
    if (errand->link.fd >= 0)
        error_add_context(&errand->error, "the daemon at %s went away",
                          errand->relay->session.path);
    return retry_because(errand, errand->error.text);
}

static bool take_refusal(struct errand *errand, struct scanner body)
{
    struct refusal refusal;
    if (!refusal_decode(body, &refusal, &errand->error))
        return false;
    errand->error = refusal.reason;
    bool may_pass = refusal.number != REFUSAL_OF_CALL && refusal.reason.kind != ERROR_PROTOCOL;
    return may_pass && retry_because(errand, refusal.reason.text);
}

/* Sets `*answered` if one of the messages that have come is the answer. */
static bool take_replies(struct errand *errand, bool *answered)
{
    while (!*answered) {
        uint16_t type;
        struct scanner body;
        if (!link_receive(&errand->link, &type, &body, &errand->error))
            return link_failed(errand);
        if (type == 0)
            break;
        if (type == MESSAGE_REFUSED)
            return take_refusal(errand, body);
        if (type != MESSAGE_ANSWER)
            continue;
        if (!answer_decode(body, &errand->answer, &errand->error))
            return false;
        if (errand->answer.verdict >= VERDICT_SEND) {
            errand->cause[0] = '\0';
            restart_clock(errand);
        }
        *answered = errand->answer.verdict != VERDICT_COPYING;
    }
    return true;
}

bool errand_ask(struct errand *errand, int attached)
{
    struct iovec rest = {errand->message.data, errand->message.size};
    uint64_t asked_at = clock_steady();
    bool answered = false;
    if (errand->message.failed)
        return failure_no_memory(&errand->error);
    bytes_clear(&errand->message);
    for (;;) {
        size_t sent = 0;
        if (rest.iov_len > 0 && !errand->link.deaf &&
            !link_send(&errand->link, &rest, 1, attached, &sent, &errand->error))
            return link_failed(errand);
        rest = (struct iovec){(uint8_t *)rest.iov_base + sent, rest.iov_len - sent};
        attached = sent > 0 ? -1 : attached;
        if (!take_replies(errand, &answered)) {
            errand->unanswered |= rest.iov_len == 0;
            return false;
        }
        if (answered)
            return errand->answer.verdict != VERDICT_LATER ||
                   retry_because(errand, errand->answer.cause);
        uint64_t until = max_u64(errand->deadline, asked_at + ANSWER_PATIENCE);
        if (clock_steady() >= until)
            return time_out(errand);
        if (sent == 0 && !sleep_until(errand, until))
            return false;
    }
}

bool errand_run(struct errand *errand, bool (*converse)(struct errand *errand, void *context),
                void *context)
{
    restart_clock(errand);
    for (uint64_t pause = FIRST_PAUSE;; pause = min_u64(2 * pause, LONGEST_PAUSE)) {
        errand->may_retry = false;
        bool done = link_open(&errand->link, errand->relay->session.path, &errand->error)
                        ? converse(errand, context)
                        : link_failed(errand);
        link_close(&errand->link);
        if (done || !errand->may_retry)
            return done;
        if (clock_steady() >= errand->deadline)
            return time_out(errand);
        if (!sleep_until(errand, min_u64(clock_steady() + pause, errand->deadline)))
            return false;
    }
}
