//! A client's commands, and the replies that it reads.

use bstr::{BString, ByteSlice};
use nextmail_mail::{Address, Envelope, Recipient};

use crate::xtext;

/// No honest reply is this long.
pub const LONGEST_REPLY: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    pub code: u16,
    /// Every line with its code, and LF between them.
    pub text: BString,
}

#[derive(Debug, PartialEq)]
pub struct MalformedReply;

impl Reply {
    /// The reply that `input` starts with, and its length; `None` if more is needed.
    pub fn parse(input: &[u8]) -> Result<Option<(Self, usize)>, MalformedReply> {
        let mut used = 0;
        for line in input.lines_with_terminator().take_while(|line| line.ends_with(b"\n")) {
            used += line.len();
            let &[first @ b'2'..=b'5', second @ b'0'..=b'9', third @ b'0'..=b'9', next, ..] = line else {
                return Err(MalformedReply);
            };
            if next != b'-' {
                let code =
                    [first, second, third].iter().fold(0, |code, digit| code * 10 + u16::from(digit - b'0'));
                return Ok(Some((Self { code, text: bstr::join("\n", input[..used].lines()).into() }, used)));
            }
        }
        if input.len() > LONGEST_REPLY { Err(MalformedReply) } else { Ok(None) }
    }

    pub fn is_positive(&self) -> bool {
        self.code / 100 == 2
    }

    /// The host name that a greeting or an EHLO reply starts with.
    pub fn server_name(&self) -> &[u8] {
        self.text.get(4..).and_then(|text| text.split(u8::is_ascii_whitespace).next()).unwrap_or_default()
    }
}

/// What a server offers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extensions {
    pub starttls: bool,
    pub pipelining: bool,
    pub dsn: bool,
    pub auth_plain: bool,
    pub auth_login: bool,
    size: bool,
    eight_bit: bool,
    smtputf8: bool,
}

impl Extensions {
    pub fn parse(ehlo: &Reply) -> Self {
        let keywords = || ehlo.text.lines().skip(1).filter_map(|line| line.get(4..)?.split_str(" ").next());
        let has = |name: &str| keywords().any(|keyword| keyword.eq_ignore_ascii_case(name.as_bytes()));
        // Servers from before RFC 2554 write `AUTH=LOGIN`.
        let has_mechanism = |name: &str| {
            ehlo.text.lines().skip(1).filter_map(|line| line.get(4..)).any(|line| {
                let mut words = line.split(|byte| b" =".contains(byte));
                words.next().is_some_and(|keyword| keyword.eq_ignore_ascii_case(b"AUTH"))
                    && words.any(|word| word.eq_ignore_ascii_case(name.as_bytes()))
            })
        };
        Self {
            auth_plain: has_mechanism("PLAIN"),
            auth_login: has_mechanism("LOGIN"),
            starttls: has("STARTTLS"),
            pipelining: has("PIPELINING"),
            dsn: has("DSN"),
            size: has("SIZE"),
            eight_bit: has("8BITMIME"),
            smtputf8: has("SMTPUTF8"),
        }
    }

    /// RFC 6531 §3.2: a local part has no ASCII form, so only such a server can take one that is not.
    pub fn can_carry(&self, address: &Address) -> bool {
        self.smtputf8 || address.with_ascii_domain().as_bytes().is_ascii()
    }

    /// For `recipients` of `envelope`, all of which the server can carry.
    pub fn mail(
        &self,
        envelope: &Envelope,
        recipients: &[&Recipient],
        size: u64,
        eight_bit: bool,
    ) -> Vec<u8> {
        let addresses = || recipients.iter().map(|recipient| &recipient.address).chain([&envelope.sender]);
        let is_international = envelope.smtputf8 || addresses().any(|address| !address.local().is_ascii());
        let parameters = [
            self.size.then(|| format!(" SIZE={size}")),
            (self.eight_bit && eight_bit).then(|| " BODY=8BITMIME".into()),
            (self.smtputf8 && is_international).then(|| " SMTPUTF8".into()),
            envelope.returned.filter(|_| self.dsn).map(|returned| format!(" RET={}", returned.as_str())),
            envelope
                .envelope_id
                .as_ref()
                .filter(|_| self.dsn)
                .map(|id| format!(" ENVID={}", xtext::encode(id))),
        ];
        // `#@[]` is ours alone; other servers refuse it as bad syntax.
        let sender = if envelope.sender.is_double_bounce() { &Address::default() } else { &envelope.sender };
        self.command("MAIL FROM", sender, envelope, parameters)
    }

    pub fn rcpt(&self, envelope: &Envelope, recipient: &Recipient) -> Vec<u8> {
        let original = recipient.original.as_ref().filter(|original| self.dsn && original.is_ascii());
        let parameters = [
            recipient.notify.filter(|_| self.dsn).map(|notify| format!(" NOTIFY={notify}")),
            original.map(|original| format!(" ORCPT={}", xtext::encode(original))),
        ];
        self.command("RCPT TO", &recipient.address, envelope, parameters)
    }

    fn command<const N: usize>(
        &self,
        verb: &str,
        address: &Address,
        envelope: &Envelope,
        parameters: [Option<String>; N],
    ) -> Vec<u8> {
        let path = if self.smtputf8 && envelope.smtputf8 {
            address.quoted()
        } else {
            address.with_ascii_domain().quoted()
        };
        let parameters: String = parameters.into_iter().flatten().collect();
        [verb.as_bytes(), b":<", &path, b">", parameters.as_bytes(), b"\r\n"].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_is_read_only_when_whole() {
        let wire = b"250-mx hello\r\n250-size 10\r\n250\r\n354 next\r\n";
        assert!((0..32).all(|cut| Reply::parse(&wire[..cut]) == Ok(None)));
        let (reply, used) = Reply::parse(wire).unwrap().unwrap();
        assert_eq!((reply.code, used, reply.server_name()), (250, 32, &b"mx"[..]));
        assert!(Extensions::parse(&reply).size);
        assert_eq!(Reply::parse(b"HTTP/1.1 400\r\n"), Err(MalformedReply));
        assert_eq!(Reply::parse(&b"250-x\r\n".repeat(10_000)), Err(MalformedReply));
    }
}
