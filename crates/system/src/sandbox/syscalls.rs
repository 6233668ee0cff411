//! seccomp: which system calls a program may make. All others fail with ENOSYS, which makes the
//! C library fall back from a new call to a listed one.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Files
    SYS_openat, SYS_close, SYS_read, SYS_readv, SYS_pread64, SYS_write, SYS_writev, SYS_pwrite64, SYS_lseek,
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_fstatfs, SYS_faccessat, SYS_readlinkat, SYS_getdents64, SYS_getcwd,
    SYS_fsync, SYS_fdatasync, SYS_sync_file_range, SYS_ftruncate, SYS_fchmod, SYS_utimensat, SYS_umask, SYS_flock,
    SYS_fcntl, SYS_renameat2, SYS_linkat, SYS_unlinkat, SYS_mkdirat, SYS_dup, SYS_dup3, SYS_pipe2,
    SYS_inotify_init1, SYS_inotify_add_watch,
    // Sockets
    SYS_socketpair, SYS_connect, SYS_accept4, SYS_shutdown, SYS_getsockname, SYS_getpeername, SYS_getsockopt,
    SYS_setsockopt, SYS_recvfrom, SYS_recvmsg,
    // Waiting
    SYS_ppoll, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_eventfd2, SYS_futex, SYS_sched_yield,
    SYS_nanosleep, SYS_clock_nanosleep, SYS_restart_syscall,
    // Memory and threads
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_set_robust_list, SYS_rseq,
    SYS_sched_getaffinity, SYS_setpriority, SYS_exit, SYS_exit_group,
    // Signals
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigtimedwait, SYS_sigaltstack,
    // Facts
    SYS_getpid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_uname, SYS_sysinfo,
    SYS_getrandom, SYS_clock_gettime, SYS_clock_getres, SYS_gettimeofday,
];

#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const OLDER_FORMS: &[c_long] = &[
    SYS_open, SYS_stat, SYS_lstat, SYS_access, SYS_readlink, SYS_rename, SYS_renameat, SYS_unlink, SYS_mkdir,
    SYS_poll, SYS_epoll_wait, SYS_time,
];
#[cfg(target_arch = "aarch64")]
const OLDER_FORMS: &[c_long] = &[38]; // renameat, which the libc crate does not name here
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
const OLDER_FORMS: &[c_long] = &[];

pub fn is_supported() -> bool {
    // SAFETY: PR_GET_SECCOMP takes no arguments.
    TargetArch::try_from(std::env::consts::ARCH).is_ok() && unsafe { prctl(PR_GET_SECCOMP) } >= 0
}

pub fn restrict(network: bool) -> Result<(), seccompiler::Error> {
    if !is_supported() {
        return Ok(());
    }
    let mut rules: BTreeMap<i64, Vec<SeccompRule>> =
        ALLOWED.iter().chain(OLDER_FORMS).map(|&call| (call, Vec::new())).collect();
    // Netlink lists this host's addresses; UDP and netlink sockets are bound before use.
    let families: &[c_int] = if network { &[AF_UNIX, AF_INET, AF_INET6, AF_NETLINK] } else { &[AF_UNIX] };
    rules.insert(SYS_socket, any_of(0, families.iter().map(|&family| family as u64))?);
    if network {
        rules.insert(SYS_bind, Vec::new());
    }
    // Fast Open connects without `connect`, which is the call that Landlock watches.
    for (call, flags) in [(SYS_sendto, 3), (SYS_sendmsg, 2), (SYS_sendmmsg, 3)] {
        rules.insert(call, vec![rule(flags, SeccompCmpOp::MaskedEq(MSG_FASTOPEN as u64), 0)?]);
    }
    rules.insert(SYS_ioctl, any_of(1, [FIONBIO as _, FIONREAD as _])?);
    rules.insert(SYS_prctl, any_of(0, [PR_SET_NAME as u64])?);
    // `abort` signals its own process.
    rules.insert(SYS_tgkill, any_of(0, [u64::from(std::process::id())])?);
    // Threads, but no processes.
    rules.insert(SYS_clone, vec![rule(0, SeccompCmpOp::MaskedEq(CLONE_THREAD as u64), CLONE_THREAD as u64)?]);

    let architecture = TargetArch::try_from(std::env::consts::ARCH)?;
    let filter =
        SeccompFilter::new(rules, SeccompAction::Errno(ENOSYS as u32), SeccompAction::Allow, architecture)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}

fn any_of(argument: u8, values: impl IntoIterator<Item = u64>) -> Result<Vec<SeccompRule>, BackendError> {
    values.into_iter().map(|value| rule(argument, SeccompCmpOp::Eq, value)).collect()
}

fn rule(argument: u8, test: SeccompCmpOp, value: u64) -> Result<SeccompRule, BackendError> {
    SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?])
}
