//! The servers that take mail from the network, ask `directoryd` about each recipient, and stream each
//! message to the queue: the `smtpd` daemon, and the one-shot programs that run under tcpserver.

pub mod one_shot;

mod admission;
mod bad_lists;
mod checkpassword;
mod client;
mod daemon;
mod directory;
mod local_routing;
mod patience;
mod policy;
mod qmqp_connection;
mod queueing;
mod settings;
mod smtp_connection;
mod stdio;
mod tls;
mod variables;
mod visit;

use std::net::IpAddr;

use tokio::sync::watch;

pub use daemon::run;
pub use settings::SmtpdSettings;
pub use tls::parse_certificate;
pub use variables::HONOURED_VARIABLES;

/// What the connections of one process share.
struct Server {
    certificates: Option<tls::Certificates>,
    checker: Option<checkpassword::Checker>,
    admission: admission::Admission,
    directory: directory::Directory,
    queue: queueing::Queue,
    /// As they were at the start: the sandbox hides later changes.
    own_addresses: Vec<IpAddr>,
    /// Every listener and session holds a receiver, so it closes when the last has ended.
    stopping: watch::Sender<bool>,
}
