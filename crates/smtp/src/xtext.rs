//! The encoding of ENVID and ORCPT values (RFC 3461 §4).

use bstr::BString;

/// `None` if it is malformed, or holds a control byte.
pub fn decode(mut text: &[u8]) -> Option<BString> {
    let mut decoded = BString::default();
    while let Some((&first, rest)) = text.split_first() {
        let digit = |index: usize| char::from(*rest.get(index)?).to_digit(16);
        let (byte, used) = if first == b'+' { ((digit(0)? * 16 + digit(1)?) as u8, 2) } else { (first, 0) };
        decoded.push(Some(byte).filter(|byte| !byte.is_ascii_control())?);
        text = &rest[used..];
    }
    Some(decoded)
}

pub fn encode(bytes: &[u8]) -> String {
    let piece = |&byte: &u8| match byte {
        b'!'..=b'~' if byte != b'+' && byte != b'=' => char::from(byte).to_string(),
        _ => format!("+{byte:02X}"),
    };
    bytes.iter().map(piece).collect()
}
