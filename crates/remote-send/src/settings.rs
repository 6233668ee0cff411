//! The control files that `remote-send` reads. A change holds from the next delivery.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bstr::{BStr, BString};
use nextmail_control::{Control, Networks, Settings, delivery_limits, text};

use crate::routes::Routes;
use crate::tls::Policy;

pub struct RemoteSettings {
    pub(crate) me: BString,
    pub(crate) helo: BString,
    pub(crate) routes: Routes,
    pub(crate) tls: Policy,
    sources: Vec<IpAddr>,
    /// Empty for the system's.
    pub(crate) name_servers: Vec<SocketAddr>,
    pub(crate) also_me: Networks,
    pub(crate) not_me: Networks,
    pub(crate) per_host: usize,
    pub(crate) connect_timeout: Duration,
    pub(crate) reply_timeout: Duration,
}

impl Settings for RemoteSettings {
    fn read(control: &mut Control) -> Self {
        let name_server = |entry: &BStr| {
            let word = text(entry)?;
            let parsed = word.parse().or_else(|_| word.parse().map(|ip: IpAddr| SocketAddr::new(ip, 53)));
            Ok(parsed
                .map_err(|_| format!("{entry:?} is not ADDRESS:PORT, such as 127.0.0.1:53 or [::1]:53"))?)
        };
        let source = |entry: &BStr| {
            Ok(text(entry)?
                .parse()
                .map_err(|_| format!("{entry:?} is not an IP address, such as 192.0.2.1"))?)
        };
        // So that `nextmail check` covers it.
        RunnerSettings::read(control);
        Self {
            me: control.me(),
            helo: control.host_or_me("helohost"),
            routes: Routes::read(control),
            tls: Policy::read(control),
            sources: control.list("outgoingip", source).unwrap_or_default(),
            name_servers: control.list("resolver", name_server).unwrap_or_default(),
            also_me: Networks::read(control, "moreipme"),
            not_me: Networks::read(control, "notipme"),
            per_host: delivery_limits::per_host(control),
            connect_timeout: control.timeout("timeoutconnect", 60),
            reply_timeout: control.timeout("timeoutremote", 1200),
        }
    }
}

impl RemoteSettings {
    pub fn files_with_passwords(&self) -> impl Iterator<Item = &'static str> {
        self.routes.files_with_passwords()
    }

    /// The address to dial `target` from; `None` leaves it to the system.
    pub(crate) fn source_for(&self, target: IpAddr) -> Result<Option<IpAddr>, &'static str> {
        if self.sources.iter().all(IpAddr::is_unspecified) {
            return Ok(None);
        }
        // Another family's address is not one that the site's SPF record and relays know.
        let source = self.sources.iter().find(|source| source.is_ipv4() == target.is_ipv4());
        source.map(|&source| Some(source)).ok_or("control/outgoingip has no address of that family")
    }
}

/// What `remote-runner` reads. The rest is for the site's program to make sense of.
pub(crate) struct RunnerSettings {
    pub time_limit: Duration,
}

impl Settings for RunnerSettings {
    fn read(control: &mut Control) -> Self {
        Self { time_limit: control.timeout("timeoutqmailremote", 7200).min(crate::LONGEST_JOB) }
    }
}
