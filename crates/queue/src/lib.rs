//! The queue on disk. `docs/formats.md` gives the formats; `docs/architecture.md` the crash states.

mod deposit;
mod entry;
mod journal;
mod progress;
mod record;
mod spares;
mod store;
mod writer;

pub use deposit::Deposit;
pub use entry::{Entry, Reader};
pub use progress::{Channel, Event, Progress, Status};
pub use store::Queue;
pub use writer::{Draft, Writer};

fn damaged(cause: impl Into<String>) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, cause.into())
}
