/* The command line. docs/guest.md lists the options. */
#include "address.h"
#include "relay.h"
#include "serve.h"
#include "user.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>

static uint64_t number(const char *option, const char *text, uint64_t most) {
    uint64_t value;
    if (!parse_number(text, most, &value))
        die("%s: %s is not a whole number up to %llu", option, text, (unsigned long long)most);
    return value;
}

static int descriptor(const char *option, const char *text) {
    int fd = (int)number(option, text, INT_MAX);
    if (fd < 3 || fcntl(fd, F_SETFD, FD_CLOEXEC))
        die("%s: %s is not an open descriptor above 2", option, text);
    return fd;
}

/* Reads seconds, with or without a fraction. */
static uint64_t milliseconds(const char *option, char *text) {
    char *fraction = strchr(text, '.'), digits[] = "000";
    if (fraction) {
        *fraction++ = 0;
        memcpy(digits, fraction, LEAST(strlen(fraction), 3u));
    }
    uint64_t ms = number(option, text, UINT32_MAX) * 1000 + number(option, digits, 999);
    return MOST(ms, 1u);
}

static void read_hash(Options *options, const char *text) {
    if (strlen(text) != 2 * DIGEST_SIZE || text[strspn(text, "0123456789abcdef")])
        die("--token-hash: expected a SHA-256 in lower-case hex");
    for (size_t i = 0; i < DIGEST_SIZE; i++)
        options->token_hash[i] = (uint8_t)strtoul((char[]){text[2 * i], text[2 * i + 1], 0}, NULL, 16);
    options->has_token_hash = true;
}

static void read_option(Options *options, const char *name, char *value) {
    bool own = !strcmp(name, "--own-dir");
    if (!strcmp(name, "--token-hash")) read_hash(options, value);
    else if (!strcmp(name, "--listen")) options->listen = value;
    else if (!strcmp(name, "--listen-fd")) options->listen_fd = descriptor(name, value);
    else if (!strcmp(name, "--spool")) options->spool = value;
    else if (!strcmp(name, "--spool-fd")) options->spool_fd = descriptor(name, value);
    else if (!strcmp(name, "--spool-stream-bytes")) options->stream_bytes = number(name, value, 1ull << 36);
    else if (!strcmp(name, "--spool-total-bytes")) options->total_bytes = number(name, value, 1ull << 36);
    else if (!strcmp(name, "--patience")) options->patience_ms = milliseconds(name, value);
    else if (!strcmp(name, "--deadline")) options->deadline_ms = milliseconds(name, value);
    else if (!strcmp(name, "--oom-fd")) options->oom_fd = descriptor(name, value);
    else if (!strcmp(name, "--ready-fd")) options->ready_fd = descriptor(name, value);
    else if (!strcmp(name, "--owner")) options->owner = value;
    else if (!strcmp(name, "--cgroup-fd") && options->cgroup_count < MAX_CGROUPS)
        options->cgroup_fds[options->cgroup_count++] = descriptor(name, value);
    else if ((own || !strcmp(name, "--make-dir")) && options->folder_count < MAX_FOLDERS) {
        options->folders[options->folder_count].path = value;
        options->folders[options->folder_count++].always_own = own;
    } else die("%s: unknown, or given too often", name);
}

_Noreturn static void run_serve(char **arguments) {
    Options options = {.listen_fd = -1,
                       .spool_fd = -1,
                       .oom_fd = -1,
                       .ready_fd = -1,
                       .stream_bytes = 16 * MIB,
                       .total_bytes = 128 * MIB,
                       .patience_ms = 60000};
    while (*arguments) {
        const char *name = *arguments++;
        if (!strcmp(name, "--make-tmp")) options.make_tmp = true;
        else if (!*arguments) die("%s needs a value", name);
        else read_option(&options, name, *arguments++);
    }
    if (!options.has_token_hash) die("--token-hash is required");
    if (!options.listen == (options.listen_fd < 0)) die("give one of --listen and --listen-fd");
    serve(&options);
}

_Noreturn static void run_relay(const char *address) {
    /* The token passes through it. */
    prctl(PR_SET_DUMPABLE, 0);
    struct rlimit limit;
    if (!getrlimit(RLIMIT_NOFILE, &limit))
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    relay(address);
}

static int install(const char *path) {
    const char *partial = ".sandyard-guest.partial";
    int from = open("/proc/self/exe", O_RDONLY);
    int to = from < 0 || chdir(path) ? -1 : open(partial, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW, 0700);
    ssize_t count = -1;
    while (to >= 0 && (count = read(from, scratch, CHUNK)) > 0 && write_all(to, scratch, (size_t)count)) {}
    if (count || fchmod(to, 0755) || close(to) || rename(partial, "sandyard-guest")) {
        int error = errno;
        if (to >= 0) unlink(partial);
        die("cannot install into %s: %s", path, strerror(error));
    }
    close(from);
    return 0;
}

/* Writes `USER FOLDER`, as a container runtime chose them, in the form that an image would state them. */
static int describe(const char *path) {
    static User user;
    char uid[16], group[16] = "", folder[PATH_MAX];
    snprintf(uid, sizeof uid, "%u", (unsigned)getuid());
    if (user_find(uid, &user) || user.gid != getgid())
        snprintf(group, sizeof group, ":%u", (unsigned)getgid());
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);
    if (fd < 0 || !getcwd(folder, sizeof folder) || dprintf(fd, "%s%s %s", uid, group, folder) < 0)
        die("cannot describe itself in %s: %s", path, strerror(errno));
    return 0;
}

/* Exits with 0 if a TCP connection opens within two seconds, and with 1 if not. */
static int reach(const char *host, const char *port) {
    uint8_t ip[16];
    bool v6 = strchr(host, ':');
    if (inet_pton(v6 ? AF_INET6 : AF_INET, host, ip) != 1) die("%s is not an IP address", host);
    Address address = address_of((Bytes){ip, v6 ? 16 : 4}, (uint16_t)number("port", port, 65535));
    struct pollfd wait = {socket(address.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK, 0), POLLOUT, 0};
    if (wait.fd < 0) die("cannot make a socket: %s", strerror(errno));
    if (connect(wait.fd, &address.any, address.size) && errno != EINPROGRESS) return 1;
    return poll(&wait, 1, 2000) != 1 || wait.revents != POLLOUT;
}

int main(int count, char **arguments) {
    const char *verb = count > 1 ? arguments[1] : "";
    if (!strcmp(verb, "serve")) run_serve(arguments + 2);
    if (!strcmp(verb, "relay") && count == 3) run_relay(arguments[2]);
    if (!strcmp(verb, "install") && count == 3) return install(arguments[2]);
    if (!strcmp(verb, "describe") && count == 3) return describe(arguments[2]);
    if (!strcmp(verb, "reach") && count == 4) return reach(arguments[2], arguments[3]);
    die("usage: sandyard-guest serve OPTION... | relay ADDRESS | install FOLDER | describe FILE | reach IP "
        "PORT");
}
