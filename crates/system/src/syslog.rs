//! The system log, through the C library.

use std::ffi::CString;

#[derive(Clone, Copy)]
pub enum Priority {
    Alert,
    Warning,
    Info,
}

/// `facility` is a number from RFC 5424 §6.2.1.
pub fn open(tag: CString, facility: u8) {
    // SAFETY: the library keeps the pointer, so the string is never freed.
    unsafe { libc::openlog(tag.into_raw(), 0, i32::from(facility) << 3) }
}

/// The line ends at any NUL byte.
pub fn write(priority: Priority, line: &[u8]) {
    let priority = match priority {
        Priority::Alert => libc::LOG_ALERT,
        Priority::Warning => libc::LOG_WARNING,
        Priority::Info => libc::LOG_INFO,
    };
    let line = [line, b"\0"].concat();
    // SAFETY: the format takes one string, and that ends in NUL.
    unsafe { libc::syslog(priority, c"%s".as_ptr(), line.as_ptr()) }
}
