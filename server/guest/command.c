/* A command's life: its start, its timeout, kills, its outcome, and how long it is remembered. */
#include "command.h"

#include "user.h"
#include "workload.h"

#include <sys/wait.h>

#define MAX_SUPERVISED 2048
#define MAX_FINISHED 1024
#define LINE_SIZE 256
/* How long a kill is waited for. A process in uninterruptible sleep can outlast any bound. */
#define KILL_WAIT_MS 5000

static LIST(commands);
static LIST(supervised);
static LIST(finished);
static size_t supervised_count, finished_count;
static Watch reports;
static int report_writer;

static Command *find(const char *id) {
    for (Link *link = commands.previous; link != &commands; link = link->previous)
        if (!strcmp(OWNER(link, Command, by_age)->id, id)) return OWNER(link, Command, by_age);
    return NULL;
}

static Command *supervised_by(pid_t pid) {
    EACH(link, &supervised) {
        if (OWNER(link, Command, in_queue)->supervisor.pid == pid) return OWNER(link, Command, in_queue);
    }
    return NULL;
}

Command *command_named(Peer *peer, const Fields *fields, const char *id) {
    if (peer_reject(peer, fields)) return NULL;
    Command *command = find(id);
    if (!command) peer_fail(peer, ERROR_NOT_FOUND, "the sandbox knows no command %s", id);
    return command;
}

void command_put(Payload *to, const Command *command, bool listing) {
    put_text(to, command->id);
    put_u32(to, (uint32_t)command->pid);
    put_u64(to, command->started_wall_ns);
    put_u64(to, command->input.offset);
    put_text(to, listing ? command->line : "");
    put_u8(to, listing && command->ended);
    if (listing && command->ended) command_put_result(to, command);
}

void command_put_result(Payload *to, const Command *command) {
    put_u8(to, command->outcome);
    put_u8(to, (uint8_t)command->value);
    put_u8(to, command->timed_out);
    put_u8(to, command->out_of_memory);
    put_u64(to, command->streams[0].final_size);
    put_u64(to, command->streams[1].final_size);
    put_u64(to, command->duration_ns);
    put_u64(to, command->started_wall_ns + command->duration_ns);
    put_text(to, command->message ? command->message : "");
}

/* Makes room for one more. A command that is being read stays. */
static void forget_oldest(void) {
    EACH(link, &finished) {
        Command *command = OWNER(link, Command, in_queue);
        if (finished_count < MAX_FINISHED) return;
        if (command->readers.next != &command->readers) continue;
        output_free(command);
        list_remove(&command->by_age);
        list_remove(&command->in_queue);
        free(command->message);
        free(command);
        finished_count--;
    }
}

static void decide(Command *command, Outcome outcome, int value, const char *message) {
    if (command->outcome) return;
    command->outcome = outcome;
    command->value = value;
    command->message = message ? strdup(message) : NULL;
    command->duration_ns = monotonic_ns() - command->started_ns;
}

/* Tells readers the outcome, if there is one, and killers that their work is done. */
static void announce(Command *command) {
    if (command->outcome && !command->ended) {
        command->ended = true;
        input_abandon(command);
        output_seal(command);
    }
    EACH(link, &command->killers) peer_finish(OWNER(link, Peer, link), FRAME_DONE, NULL);
}

static void finish(Command *command) {
    timer_cancel(&command->timer);
    announce(command);
    forget_oldest();
    list_append(&finished, &command->in_queue);
    finished_count++;
}

static void release(Command *command, bool supervisor_lives) {
    if (command->kill_began_ms || command->outcome == OUTCOME_LOST) kill_tagged(command->tag);
    supervisor_release(&command->supervisor, supervisor_lives);
    supervised_count--;
    finish(command);
}

/* The supervisor reports the end of its last descendant, and that ends the sweeps. */
static void sweep(Timer *timer) {
    Command *command = OWNER(timer, Command, timer);
    uint64_t spent = monotonic_ms() - command->kill_began_ms;
    kill_descendants(command->supervisor.pid);
    if (spent > KILL_WAIT_MS) announce(command);
    timer_set(timer, LEAST(5 + spent / 4, 1000u), sweep);
}

static void kill_all(Command *command) {
    if (command->kill_began_ms) return;
    command->kill_began_ms = monotonic_ms();
    if (command->pid && !command->outcome) kill(-command->pid, SIGKILL);
    /* Most commands are one group, and are gone before anyone has to search /proc. */
    timer_set(&command->timer, 0, sweep);
}

static void take_exit(Command *command, int status) {
    bool signalled = WIFSIGNALED(status);
    int value = signalled ? WTERMSIG(status) : WEXITSTATUS(status);
    /* A shell turns the death of its child into an exit code. */
    if (value == (signalled ? SIGKILL : 128 + SIGKILL) && !command->kill_began_ms)
        command->out_of_memory = workload_oom_kills() > command->oom_kills;
    decide(command, signalled ? OUTCOME_SIGNALLED : OUTCOME_EXITED, value, NULL);
}

static void read_reports(Watch *watch UNUSED, uint32_t events UNUSED) {
    Report report;
    while (read(reports.fd, &report, sizeof report) == sizeof report) {
        Command *command = supervised_by(report.supervisor);
        if (!command) continue;
        if (report.kind == REPORT_STARTED) {
            command->pid = report.value;
            output_advance(command);
            continue;
        }
        if (report.kind == REPORT_FAILED) decide(command, OUTCOME_FAILED, report.value, report.message);
        if (report.kind == REPORT_ENDED) take_exit(command, report.value);
        if (report.alone) release(command, true);
        if (report.alone || command->kill_began_ms) continue;
        timer_cancel(&command->timer);
        announce(command);
    }
}

static void time_out(Timer *timer) {
    /* It may have ended in time. Enough other reports could even make us forget it. */
    char id[MAX_ID + 1];
    strcpy(id, OWNER(timer, Command, timer)->id);
    read_reports(NULL, 0);
    Command *command = find(id);
    if (!command || command->outcome) return;
    command->timed_out = true;
    kill_all(command);
}

void commands_child_changed(pid_t pid, int status) {
    /* A stopped child is a supervisor or a file job. An orphan of the workload has another group. */
    if (WIFSTOPPED(status)) {
        if (getpgid(pid) == getpgrp()) kill(pid, SIGCONT);
        return;
    }
    read_reports(NULL, 0);
    spare_child_changed(pid);
    Command *command = supervised_by(pid);
    if (!command) return;
    if (!command->outcome && command->pid) {
        /* No timeout or kill could find it later, so it must not run on. */
        kill_descendants(command->pid);
        kill(-command->pid, SIGKILL);
    }
    decide(command, OUTCOME_LOST, 0, "its supervisor was killed inside the sandbox");
    release(command, false);
}

void commands_init(void) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) die("pipe: %s", strerror(errno));
    reports = (Watch){.fd = ends[0], .ready = read_reports};
    report_writer = ends[1];
    set_blocking(reports.fd, false);
    watch_set(&reports, EPOLLIN);
}

static Command *create(const char *id, Bytes fingerprint, const Launch *launch) {
    size_t id_size = strlen(id) + 1, line_length = LEAST(launch->argv.size - 1, LINE_SIZE);
    Command *command = calloc(1, sizeof *command + id_size + line_length + 1);
    if (!command) return NULL;
    memcpy(command->id, id, id_size);
    memcpy(command->fingerprint, fingerprint.data, FINGERPRINT_SIZE);
    command->line = command->id + id_size;
    for (size_t i = 0; i < line_length; i++)
        command->line[i] = launch->argv.data[i] ? (char)launch->argv.data[i] : ' ';
    command->terminal = launch->terminal;
    command->started_ns = monotonic_ns();
    command->started_wall_ns = wall_ns();
    command->oom_kills = workload_oom_kills();
    list_init(&command->killers);
    list_append(&commands, &command->by_age);
    output_init(command);
    input_init(command);
    return command;
}

static void start(Command *command, Launch *launch, uint16_t rows, uint16_t columns, bool no_input) {
    command->tag = launch->tag = workload_new_tag();
    bool opened = pipes_open(command, rows, columns, no_input, launch->stdio);
    bool assigned = opened && supervisor_assign(&command->supervisor, launch, report_writer);
    for (int i = 0; i < 3; i++) close_fd(&launch->stdio[i]);
    if (assigned) {
        list_append(&supervised, &command->in_queue);
        supervised_count++;
        return;
    }
    char message[512];
    snprintf(message, sizeof message, "cannot start %.300s: %s (%s)", (const char *)launch->argv.data,
             !opened && command->terminal ? "no terminal is to be had" : "the sandbox is at a limit",
             strerror(errno));
    decide(command, OUTCOME_FAILED, CAUSE_NO_RESOURCES, message);
    finish(command);
}

void serve_exec(Peer *peer, Fields *fields) {
    Launch launch = {0};
    const char *id = take_text(fields, MAX_ID);
    Reading reading = take_reading(fields);
    uint64_t timeout_ms = take_u64(fields);
    launch.terminal = take_u8(fields);
    uint16_t rows = (uint16_t)take_u32(fields), columns = (uint16_t)take_u32(fields);
    bool keep_stdin_open = take_u8(fields);
    Bytes fingerprint = take_bytes(fields);
    launch.user = take_text(fields, MAX_USER);
    launch.cwd = take_text(fields, PATH_MAX - 1);
    launch.argv = take_texts(fields);
    launch.env = take_texts(fields);
    Bytes input = take_bytes(fields);
    fields->bad |= fingerprint.size != FINGERPRINT_SIZE || !launch.argv.size || timeout_ms >> 48;
    if (peer_reject(peer, fields)) return;

    Command *command = find(id);
    if (command && memcmp(command->fingerprint, fingerprint.data, FINGERPRINT_SIZE)) {
        peer_fail(peer, ERROR_EXISTS, "process_id %s was used for another command", id);
    } else if (command) {
        output_attach(command, peer, reading);
    } else if (reading.offsets[0] || reading.offsets[1]) {
        /* The caller has output of it, so it ran and was forgotten. It must not run again. */
        peer_fail(peer, ERROR_NOT_FOUND, "the sandbox no longer knows command %s", id);
    } else if (supervised_count == MAX_SUPERVISED || !(command = create(id, fingerprint, &launch))) {
        peer_fail(peer, ERROR_EXHAUSTED, "the sandbox has no room for more than %zu commands",
                  supervised_count);
    } else {
        start(command, &launch, rows, columns, !input.size && !keep_stdin_open);
        if (timeout_ms && command->supervisor.pid) timer_set(&command->timer, timeout_ms, time_out);
        input_give(command, input, !keep_stdin_open);
        output_attach(command, peer, reading);
    }
}

void serve_signal(Peer *peer, Fields *fields) {
    const char *id = take_text(fields, MAX_ID);
    uint8_t number = take_u8(fields);
    fields->bad |= number > 64;
    read_reports(NULL, 0);
    Command *command = command_named(peer, fields, id);
    if (!command) return;
    bool killing = !number || number == SIGKILL;
    if (command->supervisor.pid && killing) {
        list_append(&command->killers, &peer->link);
        kill_all(command);
    } else if (command->outcome) {
        if (killing) kill_tagged(command->tag);
        peer_finish(peer, FRAME_DONE, NULL);
    } else if (!command->pid) {
        peer_fail(peer, ERROR_PRECONDITION, "command %s is still starting", id);
    } else {
        kill(-command->pid, number);
        peer_finish(peer, FRAME_DONE, NULL);
    }
}

void serve_processes(Peer *peer, Fields *fields UNUSED) {
    EACH(link, &commands) {
        Payload *process = payload();
        command_put(process, OWNER(link, Command, by_age), true);
        peer_send(peer, FRAME_PROCESS, process->data, process->size);
    }
    peer_finish(peer, FRAME_DONE, NULL);
}
