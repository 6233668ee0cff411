//! The users that an installation runs as.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nextmail_control::{Accounts, layout};
use nextmail_oneshot::Failure;
use nextmail_system::Ids;

/// Without `control/ids`, all of them are the installation's owner, whoever is asking.
pub fn of(root: &Path) -> Result<Accounts, Failure> {
    let accounts: Accounts = nextmail_oneshot::load(root)?;
    if accounts.separated {
        return Ok(accounts);
    }
    let control = root.join(layout::CONTROL).metadata();
    let control = control.map_err(|error| {
        Failure::temporary(format_args!("no installation at {}: {error}", root.display()))
    })?;
    Ok(Accounts::shared(Ids { uid: control.uid(), gid: control.gid() }))
}
