/* The event loop. With no timer set it sleeps for good. */
#pragma once
#include "base.h"

#include <sys/epoll.h>

typedef struct Watch {
    int fd;
    uint32_t events;
    void (*ready)(struct Watch *watch, uint32_t events);
} Watch;

typedef struct Timer {
    Link link;
    uint64_t due_ms;
    void (*fire)(struct Timer *timer);
} Timer;

void loop_init(void);
_Noreturn void loop_run(void);

/* With no events, not even a hang-up is reported. */
void watch_set(Watch *watch, uint32_t events);
/* Closes the descriptor. The watch may then be freed at once. */
void watch_close(Watch *watch);

void timer_set(Timer *timer, uint64_t ms, void (*fire)(Timer *timer));
void timer_cancel(Timer *timer);
bool timer_pending(const Timer *timer);
