//! The installation's layout and its control files. Every program works in the installation's
//! root, so paths are relative to it. Each program declares the files that it reads as [`Settings`].

pub mod certificates;
pub mod delivery_limits;
pub mod layout;
pub mod listen;
pub mod programs;
pub mod tcprules;

mod accounts;
mod cdb;
mod last_good;
mod reader;
mod tables;
mod watched;

pub use accounts::Accounts;
pub use cdb::Cdb;
pub use last_good::{LAST_GOOD, inherit};
pub use reader::{BadEntry, Control, Effect, Fault, Faults, Settings, text};
pub use tables::{DomainList, Networks, Table};
pub use watched::{Reloadable, Watched};
