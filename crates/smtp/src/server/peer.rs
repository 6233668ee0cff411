//! The Received line, in qmail's form.

use bstr::BString;
use nextmail_mail::date;

use super::Tls;

/// The two ends, as the Received line names them.
pub struct Peer {
    pub client_address: String,
    pub client_name: Option<BString>,
    pub server_name: BString,
}

impl Peer {
    pub(super) fn received_line(&self, helo: Option<&BString>, smtputf8: bool, tls: Tls, now: u64) -> String {
        let safe = |text: &[u8]| -> String {
            let is_safe = |byte: u8| byte.is_ascii_alphanumeric() || b".@%+/=:-[]_".contains(&byte);
            text.iter().map(|&byte| if is_safe(byte) { char::from(byte) } else { '?' }).collect()
        };
        let host = safe(self.client_name.as_ref().map_or(b"unknown", |name| name));
        let helo = helo.map(|helo| safe(helo)).filter(|helo| !helo.eq_ignore_ascii_case(&host));
        // RFC 3848 and RFC 6531 §4.3. Plain sessions say SMTP even after EHLO, as qmail's do.
        let protocol = match (smtputf8, tls == Tls::Active) {
            (false, false) => "SMTP",
            (false, true) => "ESMTPS",
            (true, false) => "UTF8SMTP",
            (true, true) => "UTF8SMTPS",
        };
        format!(
            "Received: from {host}{} ({})\n  by {} with {protocol}; {}\n",
            helo.map(|helo| format!(" (HELO {helo})")).unwrap_or_default(),
            safe(self.client_address.as_bytes()),
            safe(&self.server_name),
            date::header(now)
        )
    }
}
