//! Every program's settings, for the commands that look at all the control files.

use nextmail_control::listen::Listeners;
use nextmail_control::{Accounts, Control, Fault, Settings};
use nextmail_directory::Routing;
use nextmail_inject::InjectSettings;
use nextmail_oneshot::SitePrograms;
use nextmail_qmqp::client::QmqpServers;
use nextmail_queue_manager::ManagerSettings;
use nextmail_remote_send::RemoteSettings;
use nextmail_smtpd::SmtpdSettings;
use nextmail_system::Ids;

pub type Reader = fn(&mut Control) -> Vec<Fault>;

fn read<T: Settings>(control: &mut Control) -> Vec<Fault> {
    control.examine::<T>().1
}

/// Each with a user who must be able to read its files.
pub fn all(accounts: &Accounts) -> Vec<(Ids, Reader)> {
    vec![
        (accounts.qmailq, read::<Accounts>),
        (Ids::current(), read::<Listeners>),
        (accounts.qmaild, read::<SmtpdSettings>),
        (accounts.qmails, read::<SitePrograms>),
        (accounts.qmailp, read::<Routing>),
        (accounts.qmails, read::<ManagerSettings>),
        (accounts.qmailr, read::<RemoteSettings>),
        (accounts.alias, read::<InjectSettings>),
        (accounts.alias, read::<QmqpServers>),
    ]
}
