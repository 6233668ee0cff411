//! qmail's tools for tables, the queue and the log.

pub mod getpw;
pub mod newmrh;
pub mod newu;
pub mod pw2u;
pub mod qread;
pub mod qstat;
pub mod splogger;
pub mod tcp_env;

mod accounts;
mod compile;
mod ident;
mod queue;
