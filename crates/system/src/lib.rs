//! The operating system behind a safe interface. All `unsafe` and all Linux-only calls are here.
#![allow(unsafe_code)]

pub mod clock;
pub mod descriptors;
pub mod disk;
pub mod group_sync;
pub mod host_names;
pub mod log;
pub mod logins;
pub mod memory_limits;
pub mod net;
pub mod process;
pub mod sandbox;
pub mod signals;
pub mod syslog;
pub mod watch;

mod ids;
mod set_id;
pub use ids::Ids;
pub use set_id::SetId;
