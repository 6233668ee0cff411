//! The control files that `smtpd` reads. A change holds from the next connection.

use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use nextmail_control::tcprules::TcpRules;
use nextmail_control::{Cdb, Control, DomainList, Networks, Settings};
use nextmail_smtp::server::Config;
use nextmail_system::log;

use crate::bad_lists::BadLists;

pub struct SmtpdSettings {
    pub(crate) me: BString,
    pub(crate) session: Arc<Config>,
    pub(crate) timeout: Duration,
    pub(crate) most_connections: usize,
    pub(crate) most_per_address: usize,
    pub(crate) issues_tls_tickets: bool,
    /// Where `SMTPAUTH` is not set, as in the patches from before it.
    pub(crate) offers_auth: bool,
    pub relay_clients: Networks,
    /// `None` if there is no `rcpthosts`.
    pub accepted_domains: Option<DomainList>,
    pub(crate) more_accepted_domains: Cdb,
    pub(crate) bad_lists: BadLists,
    pub(crate) rules: TcpRules,
    pub(crate) local_ip_host: BString,
}

impl Settings for SmtpdSettings {
    fn read(control: &mut Control) -> Self {
        Self::read_as(control, false)
    }
}

impl SmtpdSettings {
    pub(crate) fn warn_of_missing_rcpthosts(&self) {
        if self.accepted_domains.is_none() {
            log::warning(
                "control/rcpthosts is missing, so strangers may send only to the domains that are served here",
            );
        }
    }

    /// The one-shot servers are lenient: they stand in for qmail's at a site that is used to those.
    pub(crate) fn read_as(control: &mut Control, is_lenient: bool) -> Self {
        let me = control.me();
        let mut count = |name, default| match control.number(name, default) {
            0 => usize::MAX,
            count => count as usize,
        };
        let (most_connections, most_per_address) =
            (count("concurrencyincoming", 1000), count("concurrencyperaddress", 50));
        let session = Config {
            most_recipients: count("maxrcpt", if is_lenient { 0 } else { 1000 }).min(MOST_RECIPIENTS),
            most_bad_recipients: count("brtlimit", 0),
            greeting: control.line("smtpgreeting").filter(|text| !text.is_empty()).unwrap_or(me.clone()),
            size_limit: Some(control.number("databytes", 104_857_600)).filter(|&limit| limit > 0),
            allows_bare_lf: control.number("allowbarelf", 0) != 0,
            offers_dsn: true,
            is_lenient,
        };
        Self {
            me,
            session: session.into(),
            timeout: control.timeout("timeoutsmtpd", 1200),
            most_connections,
            most_per_address,
            offers_auth: control.number("smtpauth", 0) != 0,
            issues_tls_tickets: control.number("tlstickets", 1) != 0,
            relay_clients: Networks::read(control, "relayclients"),
            accepted_domains: DomainList::read(control, "rcpthosts"),
            more_accepted_domains: Cdb::new(control.path("morercpthosts.cdb")),
            bad_lists: BadLists::read(control),
            rules: TcpRules::read(control),
            local_ip_host: control.host_or_me("localiphost"),
        }
    }
}

/// Whatever `maxrcpt` says: an envelope of this many still fits in a request to the queue.
pub const MOST_RECIPIENTS: usize = 20_000;
