//! The words that all the programs share: addresses, envelopes, routes and outcomes.

pub mod date;
pub mod domain;
pub mod header;

mod address;
mod envelope;
mod outcome;
mod printable;
mod quota;

pub use address::{Address, fold_name};
pub use envelope::{Envelope, MessageId, Notify, Order, Origin, Recipient, Return, Route};
pub use outcome::{LogText, Outcome, RemoteReply, Verdict, tally};
pub use printable::{printable, printable_ascii};
pub use quota::Quota;
