/* The record of a command, shared by command.c (its life), output.c and input.c. */
#pragma once
#include "peer.h"
#include "spare.h"
#include "spool.h"

#define MAX_ID 128
#define FINGERPRINT_SIZE 16

typedef enum { OUTCOME_NONE, OUTCOME_EXITED, OUTCOME_SIGNALLED, OUTCOME_FAILED, OUTCOME_LOST } Outcome;

typedef struct {
    Watch pipe;
    Spool spool;
    /* How much there will be. It is UINT64_MAX while the command runs. */
    uint64_t final_size;
    bool widened;
    struct Command *command;
} Stream;

typedef struct {
    Watch pipe;
    Backlog waiting;
    /* How many bytes have been accepted, and whether the end has. */
    uint64_t offset;
    bool closed, mid_line;
    Link writers;
} Input;

typedef struct Command {
    /* Every command is in order of age; one with a supervisor, or else a finished one, is in a queue. */
    Link by_age, in_queue;
    Link readers, killers;
    Stream streams[2];
    Input input;
    Timer timer;
    pid_t pid;
    Supervisor supervisor;
    bool terminal, timed_out, out_of_memory, ended;
    /* The outcome may be known before `ended`, while a kill is still reaching descendants. */
    Outcome outcome;
    int value;
    char *message;
    uint64_t tag, kill_began_ms, oom_kills, started_ns, started_wall_ns, duration_ns;
    uint8_t fingerprint[FINGERPRINT_SIZE];
    char *line;
    char id[];
} Command;

typedef struct {
    uint64_t offsets[2];
    bool back_pressure;
} Reading;

/* command.c */
void commands_init(void);
/* Returns the command that a request names, or fails the peer. */
Command *command_named(Peer *peer, const Fields *fields, const char *id);
void command_put(Payload *to, const Command *command, bool listing);
void command_put_result(Payload *to, const Command *command);
/* Takes a wait status of any child. */
void commands_child_changed(pid_t pid, int status);
Handler serve_exec, serve_signal, serve_processes;

/* pipes.c */
/* Connects a command's streams, and gives the other ends. Returns false with errno set. */
bool pipes_open(Command *command, uint16_t rows, uint16_t columns, bool no_input, int child[3]);
Handler serve_resize;

/* output.c */
void output_set_patience(uint64_t ms);
void output_init(Command *command);
Reading take_reading(Fields *fields);
void output_attach(Command *command, Peer *peer, Reading reading);
/* Sends readers whatever is new. */
void output_advance(Command *command);
/* Fixes the size of each stream. What descendants write later is read and thrown away. */
void output_seal(Command *command);
void output_free(Command *command);
Handler serve_attach;

/* input.c */
void input_init(Command *command);
void input_give(Command *command, Bytes data, bool close);
/* Drops what waits, and whatever comes later. */
void input_abandon(Command *command);
Handler serve_stdin;
