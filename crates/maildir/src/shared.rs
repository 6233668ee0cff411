//! What the threads that deliver to one directory at the same time have in common.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::{Arc, Weak};

use nextmail_system::group_sync::GroupSync;
use parking_lot::{Condvar, Mutex};

use crate::quota::Usage;

static IN_USE: Mutex<BTreeMap<OsString, Weak<Shared>>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
pub struct Shared {
    pub names: GroupSync,
    /// Deliveries that have been let in and not yet charged.
    pub reserved: Mutex<Usage>,
    pub released: Condvar,
}

impl Shared {
    pub fn of(directory: &Path) -> Arc<Self> {
        let mut in_use = IN_USE.lock();
        in_use.get(directory.as_os_str()).and_then(Weak::upgrade).unwrap_or_else(|| {
            let shared = Arc::default();
            in_use.retain(|_, shared| shared.strong_count() > 0);
            in_use.insert(directory.into(), Arc::downgrade(&shared));
            shared
        })
    }
}
