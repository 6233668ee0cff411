//! The request that `nextmail queue` makes of `queue-manager`. It is answered with `()`.

use nextmail_mail::{MessageId, Order};
use serde::{Deserialize, Serialize};

/// The most ids in one request.
pub const BATCH: usize = 10_000;

/// The order has already been written to each message's progress file.
#[derive(Serialize, Deserialize)]
pub struct Ordered {
    pub order: Order,
    pub ids: Vec<MessageId>,
}
