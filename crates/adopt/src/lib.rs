//! Taking over a qmail site, and giving it back. The site's root is the working directory.
//!
//! The plan is saved before the first change, and each step can be done twice. So a run that was
//! killed is finished by the next. `handover` has the order of the steps.

pub mod accounts;
pub mod audit;
pub mod handover;
pub mod services;

mod files;
mod patches;
mod plan;
mod processes;
mod programs;
mod queue;
mod record;
mod script;
mod sender;
mod tcprules;

pub use files::is_same_file;
pub use queue::left_behind;
pub use record::is_revertible;
pub use sender::is_delivering;
