#include "loop.h"

#include <sys/mman.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

/* After this long with no event, working memory goes back to the kernel. */
#define SETTLE_MS 1000

static int poller = -1;
static struct epoll_event batch[64];
static int batch_size;
static LIST(timers);
/* No timer is due before this. */
static uint64_t earliest_ms = UINT64_MAX;

void loop_init(void) {
    poller = epoll_create1(EPOLL_CLOEXEC);
    if (poller < 0) die("epoll: %s", strerror(errno));
}

void watch_set(Watch *watch, uint32_t events) {
    if (watch->fd < 0 || events == watch->events) return;
    int change = !events ? EPOLL_CTL_DEL : watch->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    struct epoll_event event = {.events = events, .data.ptr = watch};
    if (epoll_ctl(poller, change, watch->fd, &event) == 0) watch->events = events;
    for (int i = 0; !events && i < batch_size; i++)
        if (batch[i].data.ptr == watch) batch[i].data.ptr = NULL;
}

void watch_close(Watch *watch) {
    /* A new child may still hold a copy, which would keep the descriptor in the set. */
    watch_set(watch, 0);
    close_fd(&watch->fd);
}

void timer_set(Timer *timer, uint64_t ms, void (*fire)(Timer *timer)) {
    timer->due_ms = monotonic_ms() + ms + 1;
    timer->fire = fire;
    list_append(&timers, &timer->link);
    earliest_ms = LEAST(earliest_ms, timer->due_ms);
}

void timer_cancel(Timer *timer) {
    list_remove(&timer->link);
}

bool timer_pending(const Timer *timer) {
    return timer->link.next;
}

static void fire_timers(uint64_t now) {
    static LIST(due);
    earliest_ms = UINT64_MAX;
    EACH(link, &timers) {
        Timer *timer = OWNER(link, Timer, link);
        if (timer->due_ms <= now) list_append(&due, link);
        else earliest_ms = LEAST(earliest_ms, timer->due_ms);
    }
    while (due.next != &due) {
        Timer *timer = OWNER(due.next, Timer, link);
        timer_cancel(timer);
        timer->fire(timer);
    }
}

static void settle(void) {
    madvise(scratch, sizeof scratch, MADV_DONTNEED);
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

void loop_run(void) {
    for (bool settled = true;;) {
        uint64_t now = monotonic_ms();
        if (earliest_ms <= now) fire_timers(now);
        uint64_t wait = LEAST(earliest_ms - now, (uint64_t)(settled ? INT_MAX : SETTLE_MS));
        batch_size = epoll_wait(poller, batch, COUNT(batch), (int)wait);
        if (batch_size > 0) {
            settled = false;
        } else if (!settled && wait == SETTLE_MS) {
            settle();
            settled = true;
        }
        for (int i = 0; i < batch_size; i++) {
            Watch *watch = batch[i].data.ptr;
            if (watch) watch->ready(watch, batch[i].events);
        }
        batch_size = 0;
    }
}
