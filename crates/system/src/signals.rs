//! Signals, taken one at a time by whichever thread asks.

use std::io;

pub use nix::sys::signal::Signal;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, sigaction};
use parking_lot::{RwLock, RwLockReadGuard};

pub struct Signals(SigSet);

impl Signals {
    /// Call this before any thread starts, so that all of them leave these signals pending.
    pub fn block(signals: &[Signal]) -> io::Result<Self> {
        let set: SigSet = signals.iter().copied().collect();
        set.thread_block()?;
        Ok(Self(set))
    }

    pub fn next(&self) -> Signal {
        self.0.wait().expect("sigwait fails only for a set with an invalid signal")
    }
}

/// For a program that starts the site's own, which must inherit no signal blocked or ignored.
/// SIGTERM then does nothing to it: it ends when its caller does.
pub fn leave_to_caller() -> io::Result<()> {
    extern "C" fn nothing(_: libc::c_int) {}
    let action = SigAction::new(SigHandler::Handler(nothing), SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGTERM, Signal::SIGHUP] {
        // SAFETY: the handler does nothing.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

static WORK: RwLock<()> = RwLock::new(());

/// Puts off [`exit_when_idle`] while the guard lives. Fails once that has begun.
pub fn busy() -> io::Result<RwLockReadGuard<'static, ()>> {
    WORK.try_read().ok_or(io::ErrorKind::ConnectionReset.into())
}

/// Lets running work finish, starts no more, calls `last` and exits.
pub fn exit_when_idle(last: impl FnOnce()) -> ! {
    let _idle = WORK.write();
    last();
    std::process::exit(0)
}

/// Makes SIGTERM mean [`exit_when_idle`], and SIGHUP nothing. Call it before any thread starts.
pub fn drain_on_term() -> io::Result<()> {
    let signals = Signals::block(&[Signal::SIGTERM, Signal::SIGHUP])?;
    std::thread::Builder::new().spawn(move || {
        while signals.next() != Signal::SIGTERM {}
        exit_when_idle(|| {})
    })?;
    Ok(())
}
