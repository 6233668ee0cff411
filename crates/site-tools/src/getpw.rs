//! `qmail-getpw`.

use std::io::{self, Write};

use nextmail_directory::{Assignment, Users};
use nextmail_oneshot::Failure;
use nextmail_system::Ids;
use nix::unistd::User;

pub fn run() -> Result<u8, Failure> {
    let local = std::env::args_os().nth(1).ok_or_else(|| Failure::permanent("usage: qmail-getpw local"))?;
    let root = nextmail_oneshot::root();
    let mut alias = crate::accounts::of(&root)?.alias;
    // A qmail installation has no control/ids, and belongs to root.
    if alias.is_root()
        && let Ok(Some(user)) = User::from_name("alias")
    {
        alias = Ids { uid: user.uid.as_raw(), gid: user.gid.as_raw() };
    }
    let Assignment { owner, target } = Users::new(&root, alias)
        .system_user(local.as_encoded_bytes())
        .map_err(|error| Failure::temporary(format_args!("{error:#}")))?;
    if owner.is_root() {
        return Err(Failure::temporary(
            "there is no alias user, in control/ids or among the system's accounts",
        ));
    }
    let ids = format!("{}\0{}", owner.uid, owner.gid);
    let fields: [&[u8]; 6] =
        [&target.user, ids.as_bytes(), &target.home, &target.dash, &target.extension, b""];
    io::stdout().write_all(&fields.join(&0))?;
    io::stdout().flush()?;
    Ok(0)
}
