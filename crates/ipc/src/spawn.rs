//! The one request that the supervisor takes, from `directoryd` alone. A socket comes with it.

use nextmail_system::Ids;
use serde::{Deserialize, Serialize};

/// No such request is longer.
pub const FRAME_LIMIT: usize = 16;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Spawn {
    pub role: Role,
    pub owner: Ids,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    LocalDeliver,
    Runner,
}
