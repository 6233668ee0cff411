//! qmail's routing by control files, which are reread on SIGHUP.

use bstr::{BString, ByteSlice};
use nextmail_control::{Control, DomainList, Settings, Table};
use nextmail_mail::{Address, Route};

pub struct Routing {
    locals: DomainList,
    virtual_domains: Table<BString>,
    percent_hack: DomainList,
    default_host: BString,
    pub(crate) default_delivery: BString,
}

impl Settings for Routing {
    fn read(control: &mut Control) -> Self {
        let default_delivery = control.content("defaultdelivery").map(|text| text.trim_ascii().into());
        Self {
            locals: DomainList::read(control, "locals").unwrap_or_else(|| DomainList::only(&control.me())),
            virtual_domains: Table::read(control, "virtualdomains", |prepend| Ok(prepend.to_owned())),
            percent_hack: DomainList::read(control, "percenthack").unwrap_or_default(),
            default_host: control.host_or_me("envnoathost"),
            default_delivery: default_delivery
                .filter(|text: &BString| !text.is_empty())
                .unwrap_or("./Mailbox".into()),
        }
    }
}

impl Routing {
    /// `Remote` here means only that the control files do not claim the address.
    pub fn route(&self, address: &Address) -> Route {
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
