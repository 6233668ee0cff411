//! SMTP (RFC 5321) with no I/O of its own: bytes go in, and bytes and actions come out.

pub mod client;
pub mod data;
pub mod server;

mod xtext;
