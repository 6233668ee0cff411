//! Local delivery as `.qmail` files direct it, in the process of the mailbox's owner.

pub mod mbox;
pub mod program;

mod delivery;
mod environment;
mod instructions;
mod plan;
mod preview;

pub use delivery::{Deliveries, Services, private_copy};
pub use plan::Plan;
pub use preview::preview;

use std::path::Path;

use bstr::ByteSlice;

fn as_path(bytes: &[u8]) -> &Path {
    bytes.to_path().expect("on Unix, any bytes are a path")
}
