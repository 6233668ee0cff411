//! The exit statuses of `qmail-queue`, and of any program that stands in for it.

pub const ADDRESS_TOO_LONG: u8 = 11;
pub const REFUSED: u8 = 31;
pub const WRITE_FAILED: u8 = 53;
pub const READ_FAILED: u8 = 54;
pub const BAD_CONFIGURATION: u8 = 55;
pub const NO_ROOT: u8 = 61;
pub const NO_QUEUE: u8 = 62;
pub const DEFERRED: u8 = 71;
pub const TIMED_OUT: u8 = 72;
pub const NOT_CONNECTED: u8 = 73;
pub const CONNECTION_LOST: u8 = 74;
pub(crate) const BAD_ENVELOPE: u8 = 91;

/// These two, and every status between them, refuse a message for good.
pub(crate) const FIRST_PERMANENT: u8 = 11;
pub(crate) const LAST_PERMANENT: u8 = 40;

/// With either, the program has written a reason of its own.
pub(crate) const OWN_REASON: u8 = 82;
pub(crate) const OTHER_OWN_REASON: u8 = 88;

/// qmail still takes this for [`ADDRESS_TOO_LONG`].
pub(crate) const OLD_ADDRESS_TOO_LONG: u8 = 115;
