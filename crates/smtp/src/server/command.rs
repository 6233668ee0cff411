//! The arguments of MAIL and RCPT, read as leniently as qmail reads them.

use bstr::ByteSlice;
use nextmail_mail::{Address, Envelope, Notify, Recipient, Return};

use super::Reply;
use crate::xtext;

/// As in qmail, which leaves room for a prepend below the queue's limit.
const LONGEST_ADDRESS: usize = 899;

/// RFC 3461 §4.2 and §4.4.
const LONGEST_ORCPT: usize = 500;
const LONGEST_ENVID: usize = 100;

/// An envelope with no recipients yet, and the size that the client announced.
pub fn mail(argument: &[u8], is_lenient: bool) -> Result<(Envelope, u64), Reply> {
    let (sender, parameters) = path(argument, is_lenient)?;
    let (mut envelope, mut size) = (Envelope { sender, ..Envelope::default() }, 0);
    for (name, value) in split(parameters) {
        let is_valid = match &name[..] {
            b"SIZE" if !value.is_empty() && value.iter().all(u8::is_ascii_digit) => {
                size = value.to_str_lossy().parse().unwrap_or(u64::MAX);
                true
            }
            b"SIZE" => false,
            b"BODY" => value.eq_ignore_ascii_case(b"7BIT") || value.eq_ignore_ascii_case(b"8BITMIME"),
            b"SMTPUTF8" => !std::mem::replace(&mut envelope.smtputf8, true),
            b"RET" => set_once(&mut envelope.returned, Return::parse(value)),
            b"ENVID" => set_once(
                &mut envelope.envelope_id,
                xtext::decode(value).filter(|id| id.len() <= LONGEST_ENVID),
            ),
            _ => true,
        };
        refuse_unless(is_valid || is_lenient, &name)?;
    }
    Ok((envelope, size))
}

pub fn rcpt(argument: &[u8], is_lenient: bool) -> Result<Recipient, Reply> {
    let (address, parameters) = path(argument, is_lenient)?;
    if address.is_null() && !is_lenient {
        return Err(Reply::new(501, "5.1.3", "The recipient is empty"));
    }
    let mut recipient = Recipient { address, ..Recipient::default() };
    for (name, value) in split(parameters) {
        let is_valid = match &name[..] {
            b"NOTIFY" => set_once(&mut recipient.notify, Notify::parse(value)),
            b"ORCPT" => {
                let original =
                    xtext::decode(value).filter(|text| text.contains(&b';') && text.len() <= LONGEST_ORCPT);
                set_once(&mut recipient.original, original)
            }
            _ => true,
        };
        refuse_unless(is_valid || is_lenient, &name)?;
    }
    Ok(recipient)
}

fn set_once<T>(place: &mut Option<T>, value: Option<T>) -> bool {
    std::mem::replace(place, value).is_none() && place.is_some()
}

fn refuse_unless(is_valid: bool, name: &[u8]) -> Result<(), Reply> {
    if is_valid {
        Ok(())
    } else {
        Err(Reply::new(501, "5.5.4", format!("Bad or repeated {} parameter", name.as_bstr())))
    }
}

/// Names in upper case. Unknown ones are ignored, where RFC 5321 §4.1.1.11 has 555: qmail's clients rely on it.
fn split(parameters: &[u8]) -> impl Iterator<Item = (Vec<u8>, &[u8])> {
    let pairs = parameters.split_str(" ").map(|word| word.split_once_str("=").unwrap_or((word, b"")));
    pairs.map(|(name, value)| (name.to_ascii_uppercase(), value))
}

/// The colons of an IPv6 literal do not end the route.
fn after_source_route(path: &[u8]) -> Option<&[u8]> {
    let mut is_in_literal = false;
    let end = path.iter().position(|&byte| {
        is_in_literal = byte == b'[' || is_in_literal && byte != b']';
        !is_in_literal && b":>".contains(&byte)
    })?;
    path[end..].strip_prefix(b":")
}

/// The address, without brackets, source route or quoting, and what follows it.
fn path(argument: &[u8], is_lenient: bool) -> Result<(Address, &[u8]), Reply> {
    let malformed = || Reply::new(501, "5.5.2", "Write the address as FROM:<user@host> or TO:<user@host>");
    let after_colon = |text| match <[u8]>::split_once_str(text, ":") {
        Some((_, after)) => Ok(after),
        None if is_lenient => Ok(&[][..]),
        None => Err(malformed()),
    };
    let (mut rest, closer) = match argument.split_once_str("<") {
        Some((_, inside)) => (inside, b'>'),
        None => (after_colon(argument)?.trim_ascii_start(), b' '),
    };
    if rest.starts_with(b"@") {
        rest = match after_source_route(rest) {
            Some(after) => after,
            None if is_lenient => after_colon(rest)?,
            None => return Err(malformed()),
        };
    }
    let (mut address, mut is_quoted, mut bytes) = (Vec::new(), false, rest.iter());
    while let Some(&byte) = bytes.next() {
        match byte {
            b'\\' => address.extend(bytes.next()),
            b'"' => is_quoted = !is_quoted,
            _ if byte == closer && !is_quoted => break,
            _ => address.push(byte),
        }
    }
    if !is_lenient && (is_quoted || address.iter().any(u8::is_ascii_control)) {
        return Err(malformed());
    }
    if address.len() > LONGEST_ADDRESS {
        return Err(Reply::new(555, "5.5.4", "The address is too long"));
    }
    Ok((Address::new(address), bytes.as_slice()))
}
