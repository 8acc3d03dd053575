"""The system calls that a sandbox may make: no more than a default Docker container may."""

import errno
import os
import socket
from typing import Any

from sandyard.errors import ProviderError

# A name that this architecture or this libseccomp lacks is left out.
_ALLOWED = """
read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek close close_range dup dup2 dup3
open openat openat2 creat fcntl flock ioctl pipe pipe2 sendfile splice tee vmsplice copy_file_range
fsync fdatasync sync syncfs sync_file_range fallocate truncate ftruncate fadvise64 readahead cachestat

stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 getdents getdents64
getcwd chdir fchdir chroot mkdir mkdirat rmdir mknod mknodat link linkat symlink symlinkat readlink readlinkat
unlink unlinkat rename renameat renameat2 umask chmod fchmod fchmodat fchmodat2 chown fchown fchownat lchown
utime utimes utimensat futimesat name_to_handle_at
getxattr lgetxattr fgetxattr setxattr lsetxattr fsetxattr listxattr llistxattr flistxattr
removexattr lremovexattr fremovexattr

select pselect6 poll ppoll epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
eventfd eventfd2 signalfd signalfd4 inotify_init inotify_init1 inotify_add_watch inotify_rm_watch
io_setup io_destroy io_submit io_cancel io_getevents io_pgetevents

brk mmap munmap mremap mprotect madvise mincore msync mlock mlock2 mlockall munlock munlockall mseal
memfd_create membarrier remap_file_pages pkey_alloc pkey_free pkey_mprotect map_shadow_stack

fork vfork execve execveat exit exit_group wait4 waitid getpid getppid gettid getpgid getpgrp setpgid getsid
setsid prctl arch_prctl set_tid_address set_robust_list get_robust_list rseq restart_syscall
futex futex_waitv futex_wait futex_wake futex_requeue pidfd_open pidfd_send_signal
ptrace process_vm_readv process_vm_writev seccomp
landlock_create_ruleset landlock_add_rule landlock_restrict_self

getuid geteuid getresuid getgid getegid getresgid getgroups setuid setreuid setresuid setfsuid
setgid setregid setresgid setfsgid setgroups capget capset

kill tkill tgkill pause sigaltstack rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn
rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo

time times gettimeofday clock_getres clock_gettime clock_nanosleep nanosleep alarm getitimer setitimer
adjtimex timer_create timer_delete timer_getoverrun timer_gettime timer_settime
timerfd_create timerfd_gettime timerfd_settime

uname sysinfo getrandom getcpu getrusage getrlimit setrlimit prlimit64 getpriority setpriority
ioprio_get ioprio_set sched_yield sched_getaffinity sched_setaffinity sched_getattr sched_setattr
sched_getparam sched_setparam sched_getscheduler sched_setscheduler sched_get_priority_max
sched_get_priority_min sched_rr_get_interval

bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt
sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg

shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl
mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr
"""

# Anything else looks as if the kernel lacked it, so that programs fall back. These say EPERM.
_FORBIDDEN = """
open_by_handle_at bpf perf_event_open userfaultfd add_key keyctl request_key mbind get_mempolicy set_mempolicy
init_module finit_module delete_module kexec_load reboot swapon swapoff syslog acct setdomainname
settimeofday clock_settime
"""

# The launcher's own calls, which it may make and a sandbox may not. It also has clone3 and all of unshare.
_LAUNCHER_ONLY = "mount umount2 pivot_root setns sethostname open_tree move_mount mount_setattr"

_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, 16, 17)  # The last two are netlink and packet.
_NAMESPACE_FLAGS = (0x80, 0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)
# Linux, 32-bit Linux, an old version number with each, and a query.
_PERSONALITIES = (0, 0x8, 0x20000, 0x20008, 0xFFFFFFFF)


def compile_filters() -> tuple[bytes, bytes]:
    """Returns the allowlist that the launcher loads, and the filter with which a sandbox narrows it.

    Both are for this machine's architecture. Calls of another one, such as i386, fail.
    """
    try:
        import pyseccomp as seccomp
    except (ImportError, RuntimeError, OSError) as error:
        raise ProviderError(
            f"libseccomp cannot be loaded ({error}); install your system's package"
        ) from error

    allow, absent, forbid = seccomp.ALLOW, seccomp.ERRNO(errno.ENOSYS), seccomp.ERRNO(errno.EPERM)
    wide, narrow = seccomp.SyscallFilter(absent), seccomp.SyscallFilter(allow)
    for action, names in ((allow, _ALLOWED), (forbid, _FORBIDDEN)):
        for name in names.split():
            if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:
                wide.add_rule(action, name)
    for family in _FAMILIES:
        wide.add_rule(allow, "socket", seccomp.Arg(0, seccomp.EQ, family))
    wide.add_rule(allow, "socketpair", seccomp.Arg(0, seccomp.EQ, socket.AF_UNIX))
    for personality in _PERSONALITIES:
        wide.add_rule(allow, "personality", seccomp.Arg(0, seccomp.EQ, personality))

    for name in _LAUNCHER_ONLY.split():
        wide.add_rule(allow, name)
        narrow.add_rule(forbid, name)
    for name in ("clone", "unshare"):
        wide.add_rule(allow, name)
        for flag in _NAMESPACE_FLAGS:
            narrow.add_rule(forbid, name, seccomp.Arg(0, seccomp.MASKED_EQ, flag, flag))
    # A filter cannot read its flags, so programs are sent back to clone.
    wide.add_rule(allow, "clone3")
    narrow.add_rule(absent, "clone3")

    def export(program: Any) -> bytes:
        program.set_attr(seccomp.Attr.ACT_BADARCH, absent)
        with open(os.memfd_create("seccomp"), "w+b") as file:
            program.export_bpf(file)
            file.seek(0)
            return file.read()

    return export(wide), export(narrow)
