//! The users whom qmail would deliver to, and NextMail will not.

use anyhow::Result;
use bstr::ByteSlice;
use nextmail_control::Accounts;
use nextmail_directory::Users;
use nextmail_system::Ids;

/// A line for each, from `users/cdb` and `/etc/passwd`. Fails if `users/cdb` cannot be used.
pub fn refused(accounts: &Accounts) -> Result<Vec<String>> {
    let (users, mut found) = (Users::new(&std::env::current_dir()?, accounts.alias), Vec::new());
    let mut judge = |source: &str, name: &[u8], owner: Ids| {
        // qmail refuses root too.
        if let Some(cause) =
            accounts.bar_to_owning_mail(owner).filter(|_| accounts.separated && !owner.is_root())
        {
            found.push(format!(
                "{source}: mail for {:?} cannot be delivered as {owner}: {cause}",
                name.as_bstr()
            ));
        }
    };
    users.verify(|name, owner| judge("users/cdb", name, owner))?;
    let passwd = std::fs::read("/etc/passwd").unwrap_or_default();
    for (name, _) in passwd.lines().filter_map(|line| line.split_once_str(":")) {
        let is_overridden =
            users.assigned(name)?.is_some() && users.assigned(&[name, b"-"].concat())?.is_some();
        if !is_overridden
            && let Ok(user) = users.system_user(name)
            && user.target.user == name
        {
            judge("/etc/passwd", name, user.owner);
        }
    }
    Ok(found)
}
