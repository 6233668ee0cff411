//! The control files that complete addresses and name this host in a Message-ID.

use bstr::{BStr, BString, ByteSlice};
use nextmail_control::{Control, Settings};
use nextmail_mail::domain;
use nextmail_oneshot::Failure;

use crate::caller::variable;

pub struct InjectSettings {
    pub default_host: BString,
    pub default_domain: BString,
    pub plus_domain: BString,
    pub id_host: BString,
}

impl Settings for InjectSettings {
    fn read(control: &mut Control) -> Self {
        let mut me = None;
        let mut read = |name| {
            let value = control.value(name, |entry| host(nextmail_control::text(entry)?.as_bytes()));
            let value = value.map(|host| if host.is_ascii() { host } else { domain::key(&host) });
            value.unwrap_or_else(|| me.get_or_insert_with(|| control.me()).clone())
        };
        Self {
            default_host: read("defaulthost"),
            default_domain: read("defaultdomain"),
            plus_domain: read("plusdomain"),
            id_host: read("idhost"),
        }
    }
}

impl InjectSettings {
    pub(crate) fn overridden_by_variables(mut self) -> Result<Self, Failure> {
        for (name, setting) in [
            ("QMAILDEFAULTHOST", &mut self.default_host),
            ("QMAILDEFAULTDOMAIN", &mut self.default_domain),
            ("QMAILPLUSDOMAIN", &mut self.plus_domain),
            ("QMAILIDHOST", &mut self.id_host),
        ] {
            if let Some(value) = variable(&[name]) {
                *setting = host(&value).map_err(|cause| Failure::permanent(format!("{name}: {cause}")))?;
            }
        }
        Ok(self)
    }
}

/// Text that can stand after an `@` in a header. As in qmail, it may be empty or need completing.
pub fn host(text: &[u8]) -> Result<BString, String> {
    let host = text.trim_ascii();
    let is_plain = |text: &[u8], punctuation: &[u8]| {
        text.iter().all(|byte| *byte > b' ' && *byte != 0x7f && !punctuation.contains(byte))
    };
    let is_valid = match host {
        [b'[', literal @ .., b']'] => is_plain(literal, br#"()<>[]@,;\""#),
        name => is_plain(name, br#"()<>[]@,;\":"#),
    };
    if is_valid {
        Ok(host.as_bstr().into())
    } else {
        Err(format!("{:?} is not a host name; write one such as mail.example.org", BStr::new(text)))
    }
}
