//! How the programs talk: length-capped frames on Unix sockets, one request at a time on each.

pub mod delivery;
pub mod directory;
pub mod mailbox;
pub mod manager;
pub mod spawn;
pub mod submit;

mod async_link;
mod frame;
mod link;
mod pool;
mod server;

pub use async_link::AsyncLink;
pub use link::Link;
pub use pool::Pool;
pub use server::{IDLE_LIMIT, serve};

/// The names under which the supervisor passes a program its sockets.
pub mod inherited {
    /// The Unix socket that the program listens on.
    pub const LISTENER: &str = "listener";
    /// A connection to whoever asked for the program to be started.
    pub const PARENT: &str = "parent";
}
