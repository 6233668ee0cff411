//! Starting programs, and the habits of a daemon.

use std::fmt::Display;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode};
use std::sync::mpsc;
use std::{io, thread};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::Pid;

use crate::{Ids, descriptors, log};

/// Starts `command` as `ids`, in a session of its own, with named descriptors.
/// On Linux it is killed when the calling thread ends.
pub fn spawn(command: &mut Command, ids: Ids, passed: &[(&str, BorrowedFd<'_>)]) -> io::Result<Pid> {
    let parent = Pid::this();
    let detach = move || {
        // No controlling terminal: it could be used to type into the admin's shell.
        nix::unistd::setsid()?;
        // After the change of user, which clears it.
        #[cfg(target_os = "linux")]
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        if Pid::parent() == parent { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: `detach` makes system calls only; it neither allocates nor locks.
    let child = unsafe { prepare(command, ids, passed).pre_exec(detach) }.spawn()?;
    Ok(Pid::from_raw(child.id().cast_signed()))
}

/// Becomes `command`, as `ids`, with named descriptors. Returns only if it cannot.
pub fn exec(command: &mut Command, ids: Ids, passed: &[(&str, BorrowedFd<'_>)]) -> io::Error {
    prepare(command, ids, passed).exec()
}

fn prepare<'a>(command: &'a mut Command, ids: Ids, passed: &[(&str, BorrowedFd<'_>)]) -> &'a mut Command {
    let numbers: Vec<RawFd> = passed.iter().map(|(_, descriptor)| descriptor.as_raw_fd()).collect();
    let names: Vec<String> =
        passed.iter().map(|(name, descriptor)| format!("{name}={}", descriptor.as_raw_fd())).collect();
    let prepare = move || {
        for &number in &numbers {
            // SAFETY: F_SETFD touches no memory, and the caller keeps the descriptor open.
            nix::errno::Errno::result(unsafe { libc::fcntl(number, libc::F_SETFD, 0) })?;
        }
        ids.assume()?;
        // These wait until the program is ready for them, instead of killing it.
        Ok((Signal::SIGHUP | Signal::SIGALRM).thread_set_mask()?)
    };
    // SAFETY: `prepare` makes system calls only; it neither allocates nor locks.
    unsafe { command.env(descriptors::VARIABLE, names.join(",")).pre_exec(prepare) }
}

/// Starts a site's program with `descriptor` at each of `numbers`, which are from 3 to 63, and with
/// no signal blocked. Our copies of its standard streams are closed.
pub fn spawn_with_descriptor(
    mut command: Command,
    descriptor: BorrowedFd<'_>,
    numbers: &[RawFd],
) -> io::Result<Child> {
    // Every free number up to the highest is taken meanwhile. Otherwise the socket by which the
    // standard library hears of a failed exec could be among those that are overwritten.
    let mut copies = vec![descriptor.try_clone_to_owned()?];
    while copies.last().is_some_and(|copy| numbers.iter().any(|&number| copy.as_raw_fd() <= number)) {
        copies.push(descriptor.try_clone_to_owned()?);
    }
    let (source, numbers) = (copies[copies.len() - 1].as_raw_fd(), numbers.to_vec());
    let limits = crate::memory_limits::SiteLimits::inherited();
    let prepare = move || {
        limits.apply()?;
        for &number in &numbers {
            // SAFETY: dup2 touches no memory, and this child is about to exec.
            nix::errno::Errno::result(unsafe { libc::dup2(source, number) })?;
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: `prepare` makes system calls only; it neither allocates nor locks.
    unsafe { command.pre_exec(prepare) }.spawn()
}

/// Lifts the soft limits that `softlimit -m` sets by enough for our programs, which map more
/// address space than qmail's do. The hard limits hold.
pub fn allow_more_memory() -> io::Result<()> {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    const MORE_BYTES: u64 = 256 << 20;
    for resource in [Resource::RLIMIT_AS, Resource::RLIMIT_DATA] {
        let (soft, hard) = getrlimit(resource)?;
        setrlimit(resource, soft.saturating_add(MORE_BYTES as _).min(hard), hard)?;
    }
    Ok(())
}

/// For a set-id program: undoes the caller's umask and signal settings, makes a limit on file size
/// a failed write instead of death, and ends the process after `seconds`.
pub fn distrust_caller(seconds: u32) -> io::Result<()> {
    use nix::sys::signal::{SigHandler, signal};
    umask(Mode::from_bits_truncate(0o077));
    // SAFETY: no handler is installed.
    unsafe { signal(Signal::SIGXFSZ, SigHandler::SigIgn).and(signal(Signal::SIGALRM, SigHandler::SigDfl)) }?;
    SigSet::empty().thread_set_mask()?;
    nix::unistd::alarm::set(seconds);
    Ok(())
}

/// A descriptor that becomes readable when `child` exits, on systems that have such a thing.
pub fn exit_notice(child: &Child) -> Option<OwnedFd> {
    #[cfg(target_os = "linux")]
    // SAFETY: pidfd_open takes plain integers, and what it returns is a new descriptor.
    unsafe {
        let number = libc::syscall(libc::SYS_pidfd_open, child.id(), 0) as RawFd;
        if number >= 0 {
            return Some(std::os::fd::FromRawFd::from_raw_fd(number));
        }
    }
    None
}

/// Runs the body of a long-lived program, and reports why it stopped.
pub fn daemon<E: Display>(name: &'static str, body: impl FnOnce() -> Result<(), E>) -> ExitCode {
    log::name_program(name);
    umask(Mode::from_bits_truncate(0o077));
    // Other processes of the same user may neither trace this one nor read its memory.
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_dumpable(false);
    match body() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => log::fatal(format_args!("{error:#}")),
    }
}

/// For programs whose threads share state: half a program is worse than a restarted one.
pub fn exit_on_panic() {
    std::panic::set_hook(Box::new(|panic| log::fatal(format_args!("internal error: {panic}"))));
}

/// Lets the calling thread run only when nothing more urgent wants the processor.
pub fn lower_thread_priority() {
    #[cfg(target_os = "linux")]
    // SAFETY: plain integers. On Linux, "this process" means this thread.
    unsafe {
        libc::setpriority(libc::PRIO_PROCESS, 0, 19);
    }
}

/// Starts threads at the priority of its maker. A thread that has lowered its own cannot.
pub struct ThreadStarter(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl ThreadStarter {
    #[expect(clippy::new_without_default, reason = "it starts a thread")]
    pub fn new() -> Self {
        let (sender, bodies) = mpsc::channel();
        thread::spawn(move || bodies.into_iter().map(thread::spawn).for_each(drop));
        Self(sender)
    }

    pub fn start(&self, body: impl FnOnce() + Send + 'static) {
        self.0.send(Box::new(body)).expect("its thread runs as long as the sender exists");
    }
}

/// Bytes from the kernel's generator, fit for keys.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // SAFETY: the pointer and length describe `bytes`.
    nix::errno::Errno::result(unsafe { libc::getentropy(bytes.as_mut_ptr().cast(), N) })?;
    Ok(bytes)
}

/// Makes a program call [`allow_more_memory`] as it is loaded, before the runtime asks for a heap
/// and a signal stack that a small limit has no room for.
#[macro_export]
macro_rules! allow_more_memory_at_load {
    () => {
        #[used]
        #[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
        #[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = ".init_array"))]
        static AT_LOAD: extern "C" fn() = {
            extern "C" fn allow() {
                // The limit may be high enough as it is.
                let _ = $crate::process::allow_more_memory();
            }
            allow
        };
    };
}
