//! The Received line, in qmail's form.

use bstr::BString;
use nextmail_mail::date;

/// The two ends, as the Received line names them.
pub struct Peer {
    pub client_address: BString,
    pub client_name: Option<BString>,
    /// As its ident server gave it.
    pub client_user: Option<BString>,
    pub server_name: BString,
}

impl Peer {
    pub fn received_line(
        &self,
        helo: Option<&BString>,
        login: Option<&BString>,
        protocol: &str,
        now: u64,
    ) -> String {
        let safe = |text: &[u8]| -> String {
            let is_safe = |byte: u8| byte.is_ascii_alphanumeric() || b".@%+/=:-[]".contains(&byte);
            text.iter().map(|&byte| if is_safe(byte) { char::from(byte) } else { '?' }).collect()
        };
        let host = safe(self.client_name.as_ref().map_or(b"unknown", |name| name));
        let helo = helo.map(|helo| safe(helo)).filter(|helo| !helo.eq_ignore_ascii_case(&host));
        let user = login.or(self.client_user.as_ref()).map(|user| safe(user) + "@").unwrap_or_default();
        format!(
            "Received: from {host}{} ({user}{})\n  by {} with {protocol}; {}\n",
            helo.map(|helo| format!(" (HELO {helo})")).unwrap_or_default(),
            safe(&self.client_address),
            safe(&self.server_name),
            date::header(now)
        )
    }
}
