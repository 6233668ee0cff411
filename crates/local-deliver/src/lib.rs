//! The two programs that run as a mailbox's owner: the confined worker, and the unconfined runner.

pub mod runner;
pub mod worker;
