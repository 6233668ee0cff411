//! qmail's routing by control files, which are reread on SIGHUP.

use bstr::{BStr, BString, ByteSlice};
use nextmail_control::{BadEntry, Control, DomainList, Settings, Table, layout, text};
use nextmail_mail::{Address, Route, domain};

pub struct Routing {
    locals: DomainList,
    virtual_domains: Table<BString>,
    percent_hack: DomainList,
    default_host: BString,
    pub(crate) default_delivery: BString,
    pub(crate) quota_policy: QuotaPolicy,
}

/// `control/maildirquota`. Stock qmail ignores `maildirsize`, and an adopted site may go on doing so.
pub struct QuotaPolicy {
    /// For classic qmail users. An account's quota is in the directory.
    pub obeys_maildirsize: bool,
}

impl Settings for QuotaPolicy {
    fn read(control: &mut Control) -> Self {
        let parse = |entry: &BStr| match text(entry)? {
            "0" => Ok(false),
            "1" | "" => Ok(true),
            _ => Err(format!(
                "{entry:?} is not a switch; write 1 to obey maildirsize files or 0 to ignore them"
            )),
        };
        Self { obeys_maildirsize: control.value("maildirquota", parse).unwrap_or(true) }
    }
}

impl Settings for Routing {
    fn read(control: &mut Control) -> Self {
        let lines = match std::env::var_os(layout::DEFAULT_DELIVERY_VARIABLE) {
            // With its line end, an empty argument is a blank first line, which defers as in qmail.
            Some(given) => Some(vec![given.into_encoded_bytes().into(), BString::default()]),
            None => control.list("defaultdelivery", delivery_line).filter(|lines| !lines.is_empty()),
        };
        Self {
            locals: DomainList::read(control, "locals").unwrap_or_else(|| DomainList::only(&control.me())),
            virtual_domains: Table::read(control, "virtualdomains", prepend),
            percent_hack: DomainList::read(control, "percenthack").unwrap_or_default(),
            default_host: control.host_or_me("envnoathost"),
            default_delivery: lines.map_or("./Mailbox".into(), |lines| bstr::join("\n", lines).into()),
            quota_policy: QuotaPolicy::read(control),
        }
    }
}

fn prepend(value: &BStr) -> Result<BString, String> {
    match text(value)? {
        comment if comment.starts_with('#') => Ok(BString::default()),
        user if user.contains([' ', '\t']) => Err(format!("{value:?} is not one user; write DOMAIN:USER")),
        user => Ok(user.into()),
    }
}

/// A line as in a `.qmail` file, where a path that starts any other way would be taken for an address.
fn delivery_line(line: &BStr) -> Result<BString, BadEntry> {
    match line.as_bytes() {
        [b'|', ..] => Ok(line.into()),
        [b'.' | b'/', ..] => Ok(text(line)?.into()),
        _ if line.contains(&b'/') && !line.contains(&b'@') => {
            Err(format!("{line:?} would forward the mail; start a path with ./ or /, such as ./Maildir/")
                .into())
        }
        _ => Ok(text(line)?.into()),
    }
}

impl Routing {
    /// Adds `envnoathost` and applies `percenthack`.
    pub fn complete(&self, address: &Address) -> Address {
        let mut address = match address.domain() {
            Some(_) => address.clone(),
            None => Address::join(address.as_bytes(), &self.default_host),
        };
        let mut domain = address.domain_key();
        while self.percent_hack.contains(&domain)
            && let Some((local, host)) = address.local().rsplit_once_str("%")
        {
            address = Address::join(local, host);
            domain = address.domain_key();
        }
        address
    }

    /// Whether a line other than the catch-all makes a completed address local.
    pub fn names(&self, address: &Address) -> bool {
        let (domain, virtual_domains) = (address.domain_key(), &self.virtual_domains);
        let named =
            domain::wildcards(&domain).filter(|key| !key.is_empty()).find_map(|key| virtual_domains.get(key));
        self.locals.contains(&domain)
            || virtual_domains.get(&address.key()).or(named).is_some_and(|prepend| !prepend.is_empty())
    }

    /// `Remote` here means only that the control files do not claim the address.
    pub fn route(&self, address: &Address) -> Route {
        let address = self.complete(address);
        let domain = address.domain_key();
        if self.locals.contains(&domain) {
            return Route::Local(address);
        }
        match self.virtual_domains.get(&address.key()).or_else(|| self.virtual_domains.for_domain(&domain)) {
            Some(prepend) if !prepend.is_empty() => {
                Route::Local(Address::new([prepend, &b"-"[..], address.as_bytes()].concat()))
            }
            _ => Route::Remote(address),
        }
    }
}
