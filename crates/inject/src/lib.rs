//! qmail-inject and sendmail: completing a message from a local user.

pub mod mailsubj;
pub mod predate;
pub mod qmail_inject;
pub mod sendmail;

mod address_list;
mod caller;
mod completion;
mod draft;
mod fields;
mod injection;
mod settings;
mod tokens;
mod unix_lines;

pub use settings::InjectSettings;
