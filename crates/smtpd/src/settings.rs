//! The control files that `smtpd` reads. A change holds from the next connection.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use nextmail_control::{Cdb, Control, DomainList, Networks, Settings};
use nextmail_mail::Address;
use nextmail_smtp::server::Config;

pub struct SmtpdSettings {
    pub(crate) me: BString,
    pub(crate) session: Arc<Config>,
    pub(crate) timeout: Duration,
    pub(crate) most_connections: usize,
    pub(crate) most_per_address: usize,
    pub(crate) issues_tls_tickets: bool,
    pub relay_clients: Networks,
    /// `None` if there is no `rcpthosts`.
    pub accepted_domains: Option<DomainList>,
    pub(crate) more_accepted_domains: Cdb,
    pub(crate) bad_senders: HashSet<BString>,
    pub(crate) local_ip_host: BString,
}

impl Settings for SmtpdSettings {
    fn read(control: &mut Control) -> Self {
        let me = control.me();
        let mut count = |name, default| match control.number(name, default) {
            0 => usize::MAX,
            count => count as usize,
        };
        let (most_connections, most_per_address) =
            (count("concurrencyincoming", 1000), count("concurrencyperaddress", 50));
        let session = Config {
            most_recipients: count("maxrcpt", 1000).min(MOST_RECIPIENTS),
            greeting: control.line("smtpgreeting").filter(|text| !text.is_empty()).unwrap_or(me.clone()),
            size_limit: Some(control.number("databytes", 104_857_600)).filter(|&limit| limit > 0),
            allows_bare_lf: control.number("allowbarelf", 0) != 0,
        };
        let bad_senders = control.list("badmailfrom", |entry| Ok(Address::new(entry.to_vec()).key()));
        Self {
            me,
            session: session.into(),
            timeout: control.timeout("timeoutsmtpd", 1200),
            most_connections,
            most_per_address,
            issues_tls_tickets: control.number("tlstickets", 1) != 0,
            relay_clients: Networks::read(control, "relayclients"),
            accepted_domains: DomainList::read(control, "rcpthosts"),
            more_accepted_domains: Cdb::new(control.path("morercpthosts.cdb")),
            bad_senders: bad_senders.into_iter().flatten().collect(),
            local_ip_host: control.host_or_me("localiphost"),
        }
    }
}

/// Whatever `maxrcpt` says: an envelope of this many still fits in a request to the queue.
const MOST_RECIPIENTS: usize = 20_000;
