//! Requests to `directoryd`. Each is answered with an [`Answer`] of the type that it names.

use bstr::BString;
use nextmail_mail::{Address, Outcome, Route};
use serde::{Deserialize, Serialize};

use crate::mailbox::{Permit, WorkerId};

/// The most addresses in one `Route` or `Place` request.
pub const BATCH: usize = 100;

/// An `Err` says why the directory cannot tell now. It is never a reason to bounce.
pub type Answer<T> = Result<T, String>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// From `smtpd`: gives [`Standing`].
    Recipient(Address),
    /// From `queue-manager`, like all below: gives a [`Placement`] for each.
    Place(Vec<Destination>),
    /// Gives a fresh [`Located`].
    Locate(Route),
    /// Gives `()`, with a connection to the worker attached.
    Worker(WorkerId),
    /// Rereads the files that route mail, and gives `()`.
    Reload,
}

/// What is known of a recipient at RCPT.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    /// As `envnoathost` and `percenthack` leave it.
    pub address: Address,
    pub claim: Claim,
    /// `None` if the mail would leave this host.
    pub presence: Option<Answer<Presence>>,
}

/// What makes an address this host's own.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Claim {
    Directory,
    /// A line of `locals` or `virtualdomains` names it.
    ControlFiles,
    /// It is remote, or only the catch-all line of `virtualdomains` takes it, perhaps to send it on.
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Presence {
    Unknown,
    /// `room` is the size of the largest message that it can take, if it has a limit.
    Exists {
        room: Option<u64>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Destination {
    Unrouted(Address),
    Routed(Route),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Placement {
    pub route: Route,
    /// Deliveries that are likely to be slow together share a group: one home, or one remote domain.
    pub group: BString,
    /// Saves a `Locate` request while it is fresh.
    pub permit: Option<Permit>,
}

/// `Err` is the outcome of a delivery that needs no worker.
pub type Located = Result<Permit, Outcome>;
