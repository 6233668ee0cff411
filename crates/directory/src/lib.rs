//! Domains and accounts, and the one resolver that says where an address leads.

mod resolver;
mod routing;
mod store;
mod users;

pub use resolver::{Found, Resolver};
pub use routing::{QuotaPolicy, Routing};
pub use store::{Account, Domain, Store};
pub use users::{Assignment, Users};
